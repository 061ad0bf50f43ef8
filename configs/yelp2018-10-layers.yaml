# The paper's model with BPR on Yelp2018, at the depth of its main table.
# Not yet scored on test data.
data:
  validation: 0
model:
  layers: 10
train:
  batch_size: 131072
  epochs: 150
  lr: 0.003
  l2: 0.09

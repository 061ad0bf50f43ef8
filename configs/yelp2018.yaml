# The paper's model with BPR on Yelp2018.
# Not yet scored on test data.
data:
  validation: 0
model:
  layers: 8
train:
  batch_size: 131072
  epochs: 140
  lr: 0.004
  l2: 0.03

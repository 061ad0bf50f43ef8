# The paper's model with BPR on Yelp2018, at the depth of its main table.
data:
  validation: 0
model:
  layers: 10
train:
  batch_size: 262144
  epochs: 200
  lr: 0.008
  damping: 0.9
  l2: 0.11

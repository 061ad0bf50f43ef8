# Hard negatives on Yelp2018 at the paper's width: each negative is the hardest of 32.
data:
  validation: 0
model:
  layers: 6
  dim: 64
train:
  batch_size: 131072
  epochs: 50
  lr: 0.015
  l2: 0.36
  negatives: 32

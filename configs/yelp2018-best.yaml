# The best found on Yelp2018's validation data: four times the paper's width, and each negative is the hardest of 24.
data:
  validation: 0
model:
  layers: 6
  dim: 256
train:
  batch_size: 131072
  epochs: 38
  lr: 0.012
  l2: 0.28
  negatives: 24

# The best found on Gowalla's validation data: twice the paper's width, and each negative is the hardest of 48.
data:
  validation: 0
model:
  layers: 6
  dim: 128
train:
  batch_size: 131072
  epochs: 65
  lr: 0.012
  l2: 0.5
  negatives: 48

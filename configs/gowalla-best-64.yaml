# Hard negatives on Gowalla at the paper's width: each negative is the hardest of 48.
data:
  validation: 0
model:
  layers: 8
train:
  batch_size: 131072
  epochs: 100
  lr: 0.004
  l2: 1.0
  negatives: 48

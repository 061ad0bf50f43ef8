# LightGCN: symmetric normalization only, no residual, 3 layers, and its authors' L2.
data:
  validation: 0
model:
  layers: 3
  norms: [symmetric]
  residual: false
train:
  batch_size: 131072
  epochs: 400
  lr: 0.04
  l2: 0.0001

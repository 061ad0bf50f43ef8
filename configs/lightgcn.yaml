# LightGCN: symmetric normalization only, no residual, and 3 layers. It gains from more steps than the automatic ones.
data:
  validation: 0
model:
  layers: 3
  norms: [symmetric]
  residual: false
train:
  steps_per_epoch: 1
  epochs: 240

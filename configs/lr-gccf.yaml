# A residual linear model in the style of LR-GCCF: symmetric normalization only. Untuned.
data:
  validation: 0
model:
  layers: 3
  norms: [symmetric]
train:
  batch_size: 131072
  epochs: 200
  lr: 0.02
  l2: 0.002

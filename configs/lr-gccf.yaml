# A residual linear model in the style of LR-GCCF: symmetric normalization only.
data:
  validation: 0
model:
  layers: 3
  norms: [symmetric]

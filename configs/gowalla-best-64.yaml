# gowalla-best.yaml at the paper's width.
data:
  validation: 0
model:
  layers: 6
  dim: 64
train:
  steps_per_epoch: 2
  epochs: 56
  l2: 0.5
  negatives: 48
blend:
  neighbours: 14
  ridge: 8
  source_power: -0.25
  popularity: 0.15
runtime:
  precision: bfloat16

# The best found on Yelp2018's validation data: wide embeddings with hard negatives, blended with item neighbours.
data:
  validation: 0
model:
  layers: 6
  dim: 256
train:
  steps_per_epoch: 2
  epochs: 47
  l2: 0.28
  negatives: 24
blend:
  neighbours: 14
  ridge: 16
  source_power: -0.25
  target_power: -0.125
  popularity: 0.1
runtime:
  precision: bfloat16

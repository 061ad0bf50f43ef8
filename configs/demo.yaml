# The generated demo data is small, so it needs few steps and small batches. The weights are chosen on its validation data.
data:
  split: time
model:
  dim: 16
train:
  epochs: 10
  batch_size: 8192
  lr: 0.01
  l2: 0.3
  eval_every: 5
blend:
  trend: 4
  popularity: -2

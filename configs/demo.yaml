# The generated demo data is small, so it needs few steps and small batches.
train:
  epochs: 10
  batch_size: 8192
  lr: 0.003
  l2: 0.3
  eval_every: 5

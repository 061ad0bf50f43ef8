data:
  validation: 0.0
  test: 0.1
  split: random
  seed: 0
  format: auto
  user_column: null
  item_column: null
  time_column: null
  rating_column: null
  columns: null
  delimiter: null
  quoted: true
  encoding: utf-8
  time_format: null
  min_rating: null
  k_core: 0
model:
  layers: 2
  dim: 4
  norms:
  - left
  - symmetric
  mixing: attention
  residual: true
  holistic: true
  left_bias: 0.0
train:
  epochs: 1
  batch_size: 16
  lr: 0.004
  schedule: cosine
  beta2: 0.95
  damping: 0.0
  l2: 0.020322854432411504
  loss: bpr
  negatives: 2
  seed: 0
  eval_every: 1
  patience: 5
  checkpoint_every: 50
  checkpoint_minutes: 10.0
eval:
  k:
  - 10
  - 20
  - 50
  monitor: ndcg@20
runtime:
  device: auto
  kernel: auto
  parallel: ddp
  precision: float32
  backend: auto
  recompute: false
  cuda_graph: true
  threads: null
  memory_limit_gib: null
  tensorboard: false

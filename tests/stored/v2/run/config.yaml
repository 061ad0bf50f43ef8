data:
  validation: 0.2
  test: 0.1
  split: time
  seed: 0
  format: auto
  user_column: null
  item_column: null
  time_column: null
  rating_column: null
  columns: null
  delimiter: null
  quoted: true
  escape: auto
  join_float_ids: false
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
  epochs: 3
  batch_size: 16
  lr: 0.004
  schedule: cosine
  schedule_epochs: null
  beta2: 0.95
  damping: 0.0
  l2: 0.0011111111111111111
  loss: bpr
  negatives: 1
  attention_gradient: false
  user_power: 0.0
  seed: 0
  eval_every: 1
  patience: 5
  checkpoint_every: 1
  checkpoint_minutes: 10.0
blend:
  embeddings: 1.0
  neighbours: 1.0
  popularity: 0.0
  trend: 0.1
  half_life: 0.04
  cold: recent
  method: regression
  count: 200
  ridge: 16.0
  source_power: 0.0
  target_power: 0.0
eval:
  k:
  - 10
  - 20
  - 50
  monitor: recall@20
  validation_users: 32768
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
  timeout_minutes: 5.0
  tensorboard: false

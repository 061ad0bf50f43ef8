# The paper's model with BPR on Gowalla, at the depth of its main table.
data:
  validation: 0
model:
  layers: 10
train:
  batch_size: 131072
  epochs: 180
  lr: 0.003
  l2: 0.09

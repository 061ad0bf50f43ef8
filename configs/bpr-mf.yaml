# Matrix factorization with BPR. Untuned.
data:
  validation: 0
model:
  layers: 0
train:
  batch_size: 131072
  epochs: 300
  lr: 0.01
  l2: 0.01

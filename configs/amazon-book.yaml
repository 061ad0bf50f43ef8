# The paper's model with BPR on Amazon-Book. Untuned: the rate and L2 are those of the other two data sets.
data:
  validation: 0
model:
  layers: 10
train:
  batch_size: 131072
  epochs: 150
  lr: 0.003
  l2: 0.09

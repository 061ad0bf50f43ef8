# The paper's model with BPR on Yelp2018.
data:
  validation: 0
model:
  layers: 8
train:
  batch_size: 262144
  epochs: 380
  lr: 0.007
  damping: 0.85
  l2: 0.03

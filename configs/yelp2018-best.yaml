# The best found on Yelp2018's validation data: each negative is the hardest of 16.
# Not yet scored on test data.
data:
  validation: 0
model:
  layers: 8
train:
  batch_size: 131072
  epochs: 100
  lr: 0.004
  l2: 0.4
  negatives: 16

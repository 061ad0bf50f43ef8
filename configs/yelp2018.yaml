# The paper's model with BPR on Yelp2018.
data:
  validation: 0
model:
  layers: 8

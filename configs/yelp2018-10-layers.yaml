# The paper's model with BPR on Yelp2018, at the depth of its main table.
data:
  validation: 0
model:
  layers: 10

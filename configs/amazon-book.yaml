# The paper's model with BPR on Amazon-Book.
data:
  validation: 0
model:
  layers: 10

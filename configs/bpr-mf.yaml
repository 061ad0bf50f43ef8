# Matrix factorization with BPR.
data:
  validation: 0
model:
  layers: 0

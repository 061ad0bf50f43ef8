# The paper's model with BPR on Gowalla.
data:
  validation: 0
model:
  layers: 8

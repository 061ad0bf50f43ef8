# The paper's model with BPR on Gowalla, at the depth of its main table.
data:
  validation: 0
model:
  layers: 10

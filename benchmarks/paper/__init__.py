"""The paper's experiments, beside its figures."""

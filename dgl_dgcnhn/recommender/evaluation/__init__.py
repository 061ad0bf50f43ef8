"""Held-out data, metrics, baselines and the verdict. Needs no DGL."""

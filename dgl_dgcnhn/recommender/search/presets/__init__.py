"""The stages of `fit` and `tune`, and the baselines. They may name the terms."""

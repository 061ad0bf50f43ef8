"""The search for settings that `fit` and `tune` run."""

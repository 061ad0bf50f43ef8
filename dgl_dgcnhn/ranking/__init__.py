"""Top-k lists and their metrics. Needs no DGL."""

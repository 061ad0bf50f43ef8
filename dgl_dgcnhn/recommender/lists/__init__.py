"""From a model and a request to lists. Needs no DGL."""

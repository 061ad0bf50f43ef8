"""A finished run, ready to answer. Needs no DGL."""

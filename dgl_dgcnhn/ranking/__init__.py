"""Scorers, their top-k lists, and the lists' metrics. Needs no DGL."""

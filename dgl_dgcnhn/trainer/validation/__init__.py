"""Exact top-k ranking of all items, and the metrics of held-out pairs."""

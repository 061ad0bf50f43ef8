"""A model: how it is fitted, stored and loaded, and how it ranks."""

"""Hashing, buffers, compilation and progress: nothing about recommenders."""

"""A log and `Embeddings` in, lists out."""

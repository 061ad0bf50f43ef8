"""A graph in, `Embeddings` out, on any number of ranks. It knows nothing of the recommender."""

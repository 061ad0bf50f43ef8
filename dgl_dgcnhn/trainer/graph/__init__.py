"""The DGL heterograph, its partitioning, and one rank's share of it."""

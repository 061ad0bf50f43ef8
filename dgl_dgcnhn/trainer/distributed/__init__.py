"""The process group, and collectives that autograd can pass through."""

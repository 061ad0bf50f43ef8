"""One training: its sampler, step, loop, checkpoints and debug mode."""

"""The sparse operators: Numba for CPUs, Triton for GPUs, and stock operators to check them against."""

#!/usr/bin/env bash
# A few checked steps in one process, on the first visible GPU or else the CPU.
#
#   launch/debug.sh DATA --out RUN [--steps N] [--trace FILE] [more arguments of `dgcnhn train`]
set -euo pipefail

# Kernel errors then surface at the line that caused them.
CUDA_LAUNCH_BLOCKING=1 exec python -m dgl_dgcnhn train "$@" --debug

#!/usr/bin/env bash
# One machine.
#
#   launch/single_node.sh DATA_OR_PARTS --out RUN [more arguments of `dgcnhn train`]
#
# RANKS     how many (default: one for each GPU, or 1 without any)
# RESTARTS  how often torchrun resumes a failed job (default: 0)
set -euo pipefail

ranks=${RANKS:-$(python -W ignore -c 'import torch; print(torch.cuda.device_count() or 1)')}
# torchrun would warn that it sets this. The ranks share the cores out by themselves.
if ((ranks > 1)); then export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}; fi
exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "$ranks" --max-restarts "${RESTARTS:-0}" \
    -m dgl_dgcnhn train "$@"

#!/usr/bin/env bash
# Several machines: run the same command on each. PARTS and RUN must be on storage that all of them share.
#
#   NODES=2 RENDEZVOUS=first-host:29400 launch/multi_node.sh PARTS --out RUN [more arguments of `dgcnhn train`]
#
# NODES           how many machines
# RENDEZVOUS      host:port of one of them
# RANKS_PER_NODE  default: one for each GPU. The number of parts must divide NODES x RANKS_PER_NODE.
# NODE_ADDRESS    this machine's address, if the others can't reach it by its host name
# JOB_ID          tells apart jobs that share a rendezvous (default: dgcnhn)
# RESTARTS        how often torchrun resumes a failed job (default: 0)
#
# Set GLOO_SOCKET_IFNAME, and with GPUs NCCL_SOCKET_IFNAME, if the host name doesn't resolve to the shared network.
set -euo pipefail

exec torchrun --nnodes "${NODES:?set it to the number of machines}" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --rdzv-backend c10d --rdzv-endpoint "${RENDEZVOUS:?set it to host:port of one machine}" \
    --rdzv-id "${JOB_ID:-dgcnhn}" --max-restarts "${RESTARTS:-0}" ${NODE_ADDRESS:+--local-addr "$NODE_ADDRESS"} \
    -m dgl_dgcnhn train "$@"

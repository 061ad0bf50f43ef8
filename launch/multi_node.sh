#!/usr/bin/env bash
# Several machines: run the same command on each. PARTS and RUN must be on storage that all of them share.
#
#   NODES=2 RENDEZVOUS=first-host:29400 launch/multi_node.sh PARTS --out RUN [more arguments of `dgcnhn train`]
#
# NODES           how many machines
# RENDEZVOUS      host:port of one of them. Give each job its own port: the first to end takes the rendezvous with it.
# RANKS_PER_NODE  default: one for each GPU, or 1 without any. The number of parts must divide NODES x RANKS_PER_NODE.
# NODE_ADDRESS    this machine's address, if the others can't reach it by its host name
# JOB_ID          the job's name at the rendezvous (default: dgcnhn)
# RESTARTS        how often torchrun resumes a failed job (default: 0)
#
# Set GLOO_SOCKET_IFNAME, and with GPUs NCCL_SOCKET_IFNAME, if the host name doesn't resolve to the shared network.
set -euo pipefail

# Not torchrun's own `gpu`, which ends in a traceback before a rank can say why the GPUs are unusable.
ranks=${RANKS_PER_NODE:-$(python -W ignore -c 'import torch; print(torch.cuda.device_count() or 1)')}
exec torchrun --nnodes "${NODES:?set it to the number of machines}" --nproc-per-node "$ranks" \
    --rdzv-backend c10d --rdzv-endpoint "${RENDEZVOUS:?set it to host:port of one machine}" \
    --rdzv-id "${JOB_ID:-dgcnhn}" --max-restarts "${RESTARTS:-0}" ${NODE_ADDRESS:+--local-addr "$NODE_ADDRESS"} \
    -m dgl_dgcnhn train "$@"

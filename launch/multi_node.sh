#!/usr/bin/env bash
# Several machines: run the same command on each, and on any that replaces one. RUN is in a bucket, or on a shared disk.
#
#   NODES=2 RESTARTS=3 RENDEZVOUS=first-host:29400 launch/multi_node.sh PARTS --out RUN [more arguments of `dgcnhn train`]
#
# NODES           how many machines, or MIN:MAX for an elastic job
# RENDEZVOUS      host:port of one of them, which must last as long as the job. Give each job its own port.
# RANKS_PER_NODE  default: one for each GPU, or 1 without any.
# NODE_ADDRESS    this machine's address, if RENDEZVOUS has a name and the others can't resolve this one's
# JOB_ID          the job's name at the rendezvous (default: dgcnhn)
# RESTARTS        how often the job resumes after a failure or a lost machine (default: 0, or 3 for an elastic job)
set -euo pipefail

: "${NODES:?set it to the number of machines}" "${RENDEZVOUS:?set it to host:port of one machine}"
# When a machine joins, some of the others may see their ranks end before they learn why, and count a failure.
if [[ $NODES == *:* ]]; then RESTARTS=${RESTARTS:-3}; fi
# Not torchrun's own `gpu`, which ends in a traceback before a rank can say why the GPUs are unusable.
ranks=${RANKS_PER_NODE:-$(python -W ignore -c 'import torch; print(torch.cuda.device_count() or 1)')}
exec python -m dgl_dgcnhn.trainer.distributed.launcher --nnodes "$NODES" --nproc-per-node "$ranks" \
    --rdzv-backend c10d --rdzv-endpoint "$RENDEZVOUS" \
    --rdzv-id "${JOB_ID:-dgcnhn}" --max-restarts "${RESTARTS:-0}" ${NODE_ADDRESS:+--local-addr "$NODE_ADDRESS"} \
    -m dgl_dgcnhn train "$@"

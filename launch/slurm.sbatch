#!/usr/bin/env bash
# Slurm. Submit from the folder that holds launch/, with the environment active; options of sbatch override those below.
#
#   sbatch --nodes 2 --gpus-per-node 4 launch/slurm.sbatch PARTS --out RUN [more arguments of `dgcnhn train`]
#
# PORT                            of the rendezvous (default: a free one)
# TORCH_ELASTIC_SHUTDOWN_TIMEOUT  seconds for the last checkpoint (default: 110); raise it together with --signal
#
#SBATCH --job-name=dgcnhn
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
# Jobs that shared a port would share a rendezvous, which ends with the first of them. This script runs on the job's
# first node, where the rendezvous is, so it can ask there for a free one.
port=${PORT:-$(python -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])')}
export NODES=$SLURM_JOB_NUM_NODES JOB_ID=$SLURM_JOB_ID RENDEZVOUS=${hosts%%$'\n'*}:$port
# The ranks may take all of the notice to save, but for the seconds that the requeue needs.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-110}

# Slurm requeues a job after a preemption or a node's failure, but not at its time limit. So shortly before that, it
# signals this shell, which has the ranks save and then asks for the requeue.
out_of_time=
trap 'out_of_time=yes; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# --resume continues a requeued job, and starts a new one if RUN is empty. A trap can't interrupt a foreground command.
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" "$SLURM_SUBMIT_DIR/launch/multi_node.sh" "$@" --resume &
step=$! status=0
wait "$step" || status=$?
if [[ $out_of_time ]]; then
    wait "$step" || exec scontrol requeue "$SLURM_JOB_ID"
    status=0
fi
exit "$status"

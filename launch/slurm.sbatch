#!/usr/bin/env bash
# Slurm. Submit from the checkout, with the environment active; options of sbatch override those below.
#
#   sbatch --nodes 2 --gpus-per-node 4 launch/slurm.sbatch PARTS --out RUN [more arguments of `dgcnhn train`]
#
#SBATCH --job-name=dgcnhn
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NODES=$SLURM_JOB_NUM_NODES JOB_ID=$SLURM_JOB_ID RENDEZVOUS=${hosts%%$'\n'*}:${PORT:-29400}

# The early SIGTERM makes the ranks save. --resume continues a requeued job, and starts a new one if RUN is empty.
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" "$SLURM_SUBMIT_DIR/launch/multi_node.sh" "$@" --resume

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
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export NODES=$SLURM_JOB_NUM_NODES JOB_ID=$SLURM_JOB_ID RENDEZVOUS=${hosts%%$'\n'*}:${PORT:-29400}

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

#!/bin/bash
#SBATCH --job-name=hvdlm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# Edit only the lines above: one task for each GPU. With hvdlm's environment active, submit as
#   sbatch train.sbatch CONFIG.yaml run_dir=runs/big data.train=train.h5
# The job saves before its time is up, and requeues itself until the run is finished.

set -euo pipefail

# SLURM sets this from 23.02 on.
if [[ -z ${SLURM_JOB_END_TIME:-} ]]; then
    SLURM_JOB_END_TIME=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$SLURM_JOB_ID" --format=%e | head -n 1) || true
    export SLURM_JOB_END_TIME
fi

status=$(mktemp)
trap 'rm -f "$status"' EXIT

# Some releases do not pass --cpus-per-task on to srun. --wait=0 lets rank 0 finish saving after the others.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 --wait=0 \
    hvdlm-train --status-file "$status" "$@"

# A STOP file and train.stop_after_steps are the user's wish to stop, and a failure would only repeat.
case $(cat "$status") in
    time_limit | signal) scontrol requeue "$SLURM_JOB_ID" ;;
esac

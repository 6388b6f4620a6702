#!/bin/bash
#SBATCH --job-name=mocofast
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=12
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Usage: sbatch examples/pretrain.sbatch IMAGES RUN_FOLDER [more pretrain options]
# The job takes all of a node's memory and 96 of its CPUs, and needs mocofast on the PATH.
# Five minutes before the limit, SLURM signals the ranks. They save, and exit with status 75.
# Where the cluster sets KillOnBadExit, the first such exit would kill the others and fail the job.
srun --kill-on-bad-exit=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" mocofast pretrain --data.path "$1" --out "$2" "${@:3}"
status=$?
if [ "$status" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"

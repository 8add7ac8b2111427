#!/bin/bash
# With syncline's environment active: sbatch examples/slurm.sbatch train.py ARGS...
#SBATCH --job-name=syncline
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=01:00:00
#SBATCH --requeue

# One worker for each task. syncline calls srun itself. With --gpus-per-task=1, each sees a GPU of its own.
# A requeued job keeps its id, so it resumes. To resume in a new job, export RUN_DIR before sbatch.
exec syncline run --dir "${RUN_DIR:-run-$SLURM_JOB_ID}" "$@"

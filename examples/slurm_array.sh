#!/usr/bin/env bash
# Denoise a directory on eight GPUs:  sbatch examples/slurm_array.sh tomograms/ denoised/
# Resubmit after a failure or a timeout: outputs that are up to date are skipped.
#SBATCH --array=1-8
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=12G
#SBATCH --time=02:00:00
set -euo pipefail

jvs-infer "$1" -o "$2" --device cuda --memory 8G --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT"

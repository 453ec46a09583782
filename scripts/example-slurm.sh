#!/bin/sh
# One prediction on two nodes. Run `scripts/install` once, then from the clone:
#   sbatch scripts/example-slurm.sh gpt-j-6b prompts.jsonl results.jsonl
# The tasks find each other through Slurm's settings. The model and prompts must be on a shared disk.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --time=01:00:00
set -eu

# --resume lets a job that ran out of time be submitted again.
srun --kill-on-bad-exit scripts/launch predict --config "$1" --prompts "$2" --output "$3" --resume

#!/bin/sh
# One prediction on two nodes. In the clone, on a login node:
#   LAUNCH_JAX_EXTRA=cuda12 scripts/install
#   sbatch scripts/example-slurm.sh gpt-j-6b prompts.jsonl results.jsonl [OPTIONS OF launch predict]
# The tasks find each other through Slurm's settings. The clone, the model and the prompts must be on a shared disk.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --time=01:00:00
set -eu
config=$1 prompts=$2 output=$3
shift 3

# A login node has no card to show which JAX is needed, and a compute node may have no network to fetch it.
export LAUNCH_JAX_EXTRA="${LAUNCH_JAX_EXTRA-cuda12}"
scripts/install # does nothing if that was done; here, the tasks do not race to do it

# --resume lets a job that ran out of time be submitted again.
srun --kill-on-bad-exit scripts/launch predict --config "$config" --prompts "$prompts" --output "$output" --resume "$@"

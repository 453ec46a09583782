"""What Slurm's variables say of this job and step."""

import os
import re

from launcher.devices.processes import describe_process

_GPU_SETTINGS = ("SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_SHARDS_ON_NODE")
_BARE_SHELL = re.compile(r"(\S*/)?-?(ba|da|z|k|c|tc|fi)?sh( -[il]+| --\S+)*")


def is_job_without_gpus() -> bool:
    granted = any(os.environ.get(name) for name in _GPU_SETTINGS)
    return "SLURM_JOB_ID" in os.environ and not granted


def is_interactive_shell() -> bool:
    """Whether the task is the shell of `srun --pty bash`. The step's other shells have no input, and end at once."""
    task = os.environ.get("SLURM_TASK_PID", "")
    if "SLURM_PTY_PORT" not in os.environ or not task.isdecimal():
        return False
    # A step that is started from such a shell inherits its variables, so only the task's command can tell.
    return bool(_BARE_SHELL.fullmatch(describe_process(int(task)).command))


def first_node(node_list: str) -> str:
    """The first name in a list such as rack[1-2]n[07,09-12],login."""
    first_of_each_range = re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", node_list)
    return first_of_each_range.partition(",")[0]

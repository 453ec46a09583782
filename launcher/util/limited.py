"""Runs work that a stranger's input steers in a child process, with limits on its time and memory."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

_CHILD = Path(__file__).with_name("limited_child.py")


class OverLimitError(Exception):
    """The child used up its time, memory or stack."""


def run_limited(script: Path, request: Any, seconds: float, most_bytes: int) -> Any:
    """What the script's function `answer` gives for `request`. Both travel as JSON.

    The limits count from the end of the script's imports. Time is the processor's, so a busy machine refuses no more.
    """
    message = json.dumps([str(script), request, seconds, most_bytes])
    command = [sys.executable, "-P", str(_CHILD)]
    child = subprocess.run(command, input=message, capture_output=True, text=True, errors="replace", check=False)
    if child.returncode == 0:
        return json.loads(child.stdout)
    if child.returncode < 0 or "MemoryError" in child.stderr:
        raise OverLimitError
    raise RuntimeError(f"{script.name} failed: {child.stderr.strip()[-500:]}")

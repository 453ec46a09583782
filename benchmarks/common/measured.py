"""Runs a `launch` command, and gives its time, its peak memory and what it logged."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int
    log: str


# A child inherits its parent's peak, so a small process stands in between.
_GO_BETWEEN = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "launcher", *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
print(1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def prompt_lines(prompts: list[list[int]]) -> str:
    return "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts)


def launch(*arguments: object, stdin: str = "") -> Measurement:
    started = time.perf_counter()
    command = [sys.executable, "-c", _GO_BETWEEN, *map(str, arguments)]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(result.stderr)
    return Measurement(time.perf_counter() - started, int(result.stdout), result.stderr)

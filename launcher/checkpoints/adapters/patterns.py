"""An adapter's regular expressions. They are a stranger's, and `re` has no time limit, so a child process runs them."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from launcher.errors import InputError, brief

_CHILD = Path(__file__).with_name("patterns_child.py")
_MOST_SECONDS = 2
_MOST_BYTES = 256 << 20


def first_matches(patterns: Sequence[str], names: Sequence[str], source: str) -> list[int | None]:
    """For each module's name, the index of the first pattern that matches its end, or None.

    `source` says where the patterns are from, for a refusal.
    """
    if not patterns:
        return [None] * len(names)
    request = json.dumps([patterns, names, _MOST_SECONDS, _MOST_BYTES])
    command = [sys.executable, "-I", "-S", str(_CHILD)]
    child = subprocess.run(command, input=request, capture_output=True, text=True, check=False)
    if child.returncode:
        raise InputError(
            f"{source} takes over {_MOST_SECONDS} seconds or {_MOST_BYTES >> 20} MiB to match. Write its keys as "
            "plain module names."
        )
    answer = json.loads(child.stdout)
    if "invalid" in answer:
        pattern = brief(patterns[answer["invalid"]])
        raise InputError(f"{source} has the key {pattern}, which is no regular expression: {answer['reason'][:200]}.")
    return list(answer["matches"])

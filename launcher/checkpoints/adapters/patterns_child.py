"""Matches module names as peft does, within limits. It runs as a script, and imports only the standard library.

Its input is JSON: the patterns, the names, and the limits in seconds and bytes. Its output is JSON: for each name
the index of the first pattern that matches, or null; or else one bad pattern's index and what is wrong with it.
"""

import contextlib
import json
import re
import resource
import signal
import sys


def first_matches(patterns: list[str], names: list[str]) -> dict[str, object]:
    first: dict[str, int] = {}
    for index, pattern in enumerate(patterns):
        try:
            compiled = re.compile(rf"(.*\.)?({pattern})$")
        except (re.error, RecursionError, OverflowError) as error:
            return {"invalid": index, "reason": getattr(error, "msg", "it is too large")}
        for name in filter(compiled.match, names):
            first.setdefault(name, index)
    return {"matches": [first.get(name) for name in names]}


def main() -> None:
    patterns, names, seconds, most_bytes = json.load(sys.stdin)
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit, and ours may be lower already
        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    signal.setitimer(signal.ITIMER_PROF, seconds)  # counts processor time, so a busy machine refuses no more
    json.dump(first_matches(patterns, names), sys.stdout)


if __name__ == "__main__":
    main()

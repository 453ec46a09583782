"""Matches module names as peft does, for `run_limited`."""

import re


def answer(request: list[list[str]]) -> dict[str, object]:
    """For each name the index of the first pattern that matches, or None; or else a bad pattern's index and fault."""
    patterns, names = request
    first: dict[str, int] = {}
    for index, pattern in enumerate(patterns):
        try:
            compiled = re.compile(rf"(.*\.)?({pattern})$")
        except (re.error, RecursionError, OverflowError) as error:
            return {"invalid": index, "reason": getattr(error, "msg", "it is too large")}
        for name in filter(compiled.match, names):
            first.setdefault(name, index)
    return {"matches": [first.get(name) for name in names]}

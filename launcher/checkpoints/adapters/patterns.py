"""An adapter's regular expressions. They are a stranger's, and `re` has no time limit, so a child process runs them."""

from collections.abc import Sequence
from pathlib import Path

from launcher.errors import InputError, brief
from launcher.util.limited import OverLimitError, run_limited

_CHILD = Path(__file__).with_name("patterns_child.py")
_MOST_SECONDS = 2
_MOST_BYTES = 256 << 20


def first_matches(patterns: Sequence[str], names: Sequence[str], source: str) -> list[int | None]:
    """For each module's name, the index of the first pattern that matches its end, or None.

    `source` says where the patterns are from, for a refusal.
    """
    if not patterns:
        return [None] * len(names)
    try:
        answer = run_limited(_CHILD, [patterns, names], _MOST_SECONDS, _MOST_BYTES)
    except OverLimitError:
        raise InputError(
            f"{source} takes over {_MOST_SECONDS} seconds or {_MOST_BYTES >> 20} MiB to match. Write its keys as "
            "plain module names."
        ) from None
    if "invalid" in answer:
        pattern = brief(patterns[answer["invalid"]])
        raise InputError(f"{source} has the key {pattern}, which is no regular expression: {answer['reason'][:200]}.")
    return list(answer["matches"])

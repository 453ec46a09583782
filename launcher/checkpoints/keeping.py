"""Keeps what was costly to read for as long as one piece of work may ask for it again.

Readers remember their arrays only weakly, so that no memory outlasts its use. But a tensor that is computed from
its bytes drops them at once, and the next device's slice would fetch them anew.
"""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np


class _Current(threading.local):
    """Not a context variable: asyncio would copy it into each request's timers, which outlive the work."""

    kept: list[np.ndarray] | None = None


_CURRENT = _Current()


@contextlib.contextmanager
def keeping_reads() -> Iterator[list[np.ndarray]]:
    """Gives a list of what this thread downloads or decodes meanwhile. While it lives, none is read again."""
    kept: list[np.ndarray] = []
    outer = _CURRENT.kept
    _CURRENT.kept = kept
    try:
        yield kept
    finally:
        _CURRENT.kept = outer


def keep(array: np.ndarray) -> None:
    if _CURRENT.kept is not None:
        _CURRENT.kept.append(array)

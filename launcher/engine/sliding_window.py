"""Cuts a document into windows of the context, so that each token but the first is scored once."""

from collections.abc import Iterator
from typing import NamedTuple


class Window(NamedTuple):
    """Tokens `start` to `stop` of a document. Those from `first_scored` on are scored, given the ones before."""

    start: int
    first_scored: int
    stop: int


def sliding_windows(length: int, context: int, stride: int) -> Iterator[Window]:
    """The windows of a document of `length` tokens, for a stride from 1 to the context."""
    # Where windows do not overlap, a window's first token has nothing before it, so the last window scores it.
    span = max(context, stride + 1)
    start = 0
    first_scored = 1
    while first_scored < length:
        stop = min(start + span, length)
        yield Window(start, first_scored, stop)
        start += stride
        first_scored = stop

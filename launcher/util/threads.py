"""Spreads NumPy work, which releases Python's lock, over the host's cores."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """`map`, on a pool that all callers share, so `function` must not call this. It takes few items ahead."""
    if threads == 1:
        yield from map(function, items)
        return
    started: deque[Future[Result]] = deque()
    for item in items:
        started.append(_pool(threads).submit(function, item))
        if len(started) > 2 * threads:
            yield started.popleft().result()
    while started:
        yield started.popleft().result()


def run_in_threads(function: Callable[[Item], None], items: Iterable[Item], threads: int) -> None:
    """Calls `function` on every item, and waits for all."""
    list(map_in_threads(function, items, threads))


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "launch-numpy")

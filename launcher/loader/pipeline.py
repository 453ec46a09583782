"""Overlaps the loading of several matrices, within a bound on the host's memory."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import Any, TypeVar

Read = TypeVar("Read")
Agreed = TypeVar("Agreed")
Placed = TypeVar("Placed")


class Pipeline:
    """Takes each matrix through three stages: read it, agree on its type with the other processes, and place it.

    Matrices are read and placed side by side. They are agreed on one at a time, in the order of their submission,
    since every process must make its collectives in the same order.
    """

    def __init__(self, most_matrices: int, most_weights: int) -> None:
        self._most_matrices = most_matrices
        self._most_weights = most_weights
        self._reading = ThreadPoolExecutor(most_matrices, "launch-read")
        self._agreeing = ThreadPoolExecutor(1, "launch-agree")
        self._placing = ThreadPoolExecutor(most_matrices, "launch-place")
        self._in_flight: dict[Future[Any], int] = {}  # with each one's count of weights

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        for stage in (self._reading, self._agreeing, self._placing):
            stage.shutdown(cancel_futures=True)

    def submit(
        self,
        weights: int,
        read: Callable[[], Read],
        agree: Callable[[Read], Agreed],
        place: Callable[[Read, Agreed], Placed],
    ) -> Future[Placed]:
        """Starts on a matrix of this many weights once there is room for it. Raises the error of an earlier one."""
        while self._in_flight and not self._has_room(weights):
            for done in wait(self._in_flight, return_when=FIRST_COMPLETED).done:
                del self._in_flight[done]
                done.result()
        values = self._reading.submit(copy_context().run, read)
        agreed = self._agreeing.submit(lambda: agree(values.result()))
        placed = self._placing.submit(lambda: place(values.result(), agreed.result()))
        self._in_flight[placed] = weights
        return placed

    def _has_room(self, weights: int) -> bool:
        held = sum(self._in_flight.values())
        return len(self._in_flight) < self._most_matrices and held + weights <= self._most_weights

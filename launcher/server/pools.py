"""Threads for the slow parts of requests, so that one kind of request cannot hold up the other kinds."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from launcher.server.errors import APIError

Result = TypeVar("Result")


class Pool:
    """A few threads, and a bounded queue in front of them. Only the event loop's thread calls it."""

    def __init__(self, work: str, threads: int, most_waiting: int) -> None:
        """`work` ends the sentence "requests are waiting ..."."""
        self._work = work
        self._most_waiting = most_waiting
        self._executor = ThreadPoolExecutor(threads)
        self._waiting = -threads

    def require_room(self) -> None:
        if self._waiting >= self._most_waiting:
            raise APIError(429, f"{self._waiting} requests are waiting {self._work}. Try again soon.")

    async def run(self, function: Callable[[], Result]) -> Result:
        """The function's result. A call whose client hangs up before its turn is never made."""
        self.require_room()
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._executor, function)
        finally:
            self._waiting -= 1

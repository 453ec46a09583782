"""The thread that runs the batcher, and the queue in front of it."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING

from launcher.engine.outputs import CompletionDelta
from launcher.engine.sequence import Sequence
from launcher.mesh.shapes import Work
from launcher.server.errors import APIError, failure
from launcher.server.metrics import Metrics

if TYPE_CHECKING:
    from launcher.engine.model import Model
    from launcher.engine.scheduler import Scheduler

News = tuple[int, CompletionDelta] | APIError  # a piece comes with its draft's place in the request


@dataclass(eq=False)
class Job:
    """One request's completions. Only the event loop's thread touches its counts."""

    size: int
    streams: bool
    news: "asyncio.Queue[News]" = field(default_factory=asyncio.Queue)
    finished: int = 0
    taken: int = 0  # of those, by the request's handler

    @property
    def unsent(self) -> int:
        """Finished completions that wait for the client to read."""
        if self.streams:
            return self.finished - self.taken
        return self.size if self.finished == self.size else 0

    def deliver(self, item: News) -> None:
        self.finished += not isinstance(item, APIError) and item[1].finish_reason is not None
        self.news.put_nowait(item)

    async def deltas(self) -> AsyncIterator[tuple[int, CompletionDelta]]:
        while self.taken < self.size:
            if isinstance(item := await self.news.get(), APIError):
                raise item
            yield item
            self.taken += item[1].finish_reason is not None


@dataclass(eq=False)
class _Ticket:
    sequence: Sequence
    index: int
    job: Job
    queued_at: float | None = field(default_factory=perf_counter)  # until its first token
    is_abandoned: bool = False


class Worker:
    """Only its own thread touches the batcher, and a draft from the time that it is admitted until it is finished."""

    def __init__(self, model: "Model", work: Work, most_waiting: int, metrics: Metrics) -> None:
        self._model, self._work, self._most_waiting, self._metrics = model, work, most_waiting, metrics
        self._waiting: deque[_Ticket] = deque()
        self._running: list[_Ticket] = []
        self._jobs: set[Job] = set()
        self._changed, self._is_stopping = threading.Condition(), False
        self.places = model.plan.shape_for(work).slots * model.plan.mesh.data
        metrics.waiting.set_function(lambda: len(self._waiting))
        metrics.running.set_function(lambda: len(self._running))

    def require_room(self, count: int) -> None:
        """Completions wait to run, and then to be read. An empty queue takes a request of any size."""
        beyond_places = len(self._waiting) + len(self._running) - self.places
        unsent = sum(job.unsent for job in self._jobs)
        is_full = beyond_places >= 0 and bool(self._waiting)
        waiting = unsent + max(0, beyond_places)
        if (is_full and waiting + count > self._most_waiting) or unsent >= self._most_waiting:
            raise APIError(
                429, f"{waiting} completions are waiting, and the limit is {self._most_waiting}. Try again soon."
            )

    @contextlib.contextmanager
    def running(self, sequences: list[Sequence], streams: bool) -> Iterator[Job]:
        """Drafts that are unfinished on leaving give up their places."""
        job = Job(len(sequences), streams)
        tickets = [_Ticket(sequence, index, job) for index, sequence in enumerate(sequences)]
        with self._changed:
            self.require_room(len(tickets))
            self._waiting += tickets
            self._changed.notify()
        self._jobs.add(job)
        try:
            yield job
        finally:
            self._jobs.remove(job)
            with self._changed:
                for ticket in tickets:
                    ticket.is_abandoned = True
                self._waiting = deque(ticket for ticket in self._waiting if not ticket.is_abandoned)

    def stop(self) -> None:
        with self._changed:
            self._is_stopping = True
            self._changed.notify()

    def run(self, loop: asyncio.AbstractEventLoop) -> None:
        """Until `stop`. A step that fails takes its cache with it, so a new batcher follows."""
        while not self._is_stopping:
            try:
                self._run_scheduler(self._model.scheduler(self._work), loop)
            except Exception as error:
                api_error = failure(error)
                loop.call_soon_threadsafe(_deliver, [(ticket, api_error) for ticket in self._take_failed()])

    def _run_scheduler(self, scheduler: "Scheduler", loop: asyncio.AbstractEventLoop) -> None:
        while self._refill(scheduler):
            scheduler.step()
            if news := self._collect():
                loop.call_soon_threadsafe(_deliver, news)

    def _take_failed(self) -> list[_Ticket]:
        """Those of the batch. If there was none, no batcher could be made, and that fails the next that come."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._running or self._is_stopping)
            if not self._running:
                self._running, self._waiting = list(self._waiting), deque()
            failed, self._running = self._running, []
        return failed

    def _refill(self, scheduler: "Scheduler") -> bool:
        with self._changed:
            for ticket in [ticket for ticket in self._running if ticket.is_abandoned]:
                scheduler.remove(ticket.sequence)
                self._retire(ticket)
            self._changed.wait_for(lambda: self._waiting or self._running or self._is_stopping)
            while self._waiting and scheduler.room:
                self._running.append(self._waiting.popleft())
                scheduler.admit(self._running[-1].sequence)
        return not self._is_stopping

    def _collect(self) -> list[tuple[_Ticket, News]]:
        news: list[tuple[_Ticket, News]] = []
        for ticket in self._running:
            sequence = ticket.sequence
            if sequence.new_tokens or sequence.finish_reason:
                if ticket.queued_at:
                    self._metrics.first_token_seconds.observe(perf_counter() - ticket.queued_at)
                    ticket.queued_at = None
                if (ticket.job.streams or sequence.finish_reason) and (delta := sequence.release_delta()):
                    news.append((ticket, (ticket.index, delta)))
        # Only now, so that a failure above leaves every ticket to be told of it.
        for ticket in [ticket for ticket in self._running if ticket.sequence.finish_reason]:
            self._retire(ticket)
        return news

    def _retire(self, ticket: _Ticket) -> None:
        self._running.remove(ticket)
        self._metrics.count_tokens(ticket.sequence)


def _deliver(news: Iterable[tuple[_Ticket, News]]) -> None:
    for ticket, item in news:
        ticket.job.deliver(item)

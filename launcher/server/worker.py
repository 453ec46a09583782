"""The thread that runs the scheduler, and the queue in front of it."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING

from launcher.engine.leader import SECONDS_BETWEEN_HEARTBEATS, Leader
from launcher.engine.sequence import Sequence
from launcher.errors import InputError
from launcher.mesh.shapes import Work
from launcher.server.errors import APIError, as_api_error
from launcher.server.metrics import Metrics
from launcher.server.response import ChoiceDelta

if TYPE_CHECKING:
    from launcher.engine.core import Engine
    from launcher.engine.model import Model
    from launcher.engine.scheduler import Scheduler

Update = ChoiceDelta | Exception  # what the worker tells a request's handler


@dataclass(eq=False)
class Job:
    """One request's completions. Only the event loop's thread touches its counts."""

    size: int
    streams: bool
    updates: "asyncio.Queue[Update]" = field(default_factory=asyncio.Queue)
    finished: int = 0
    taken: int = 0  # of those, by the request's handler

    @property
    def unsent(self) -> int:
        """The number of finished completions that wait for the client to read."""
        if self.streams:
            return self.finished - self.taken
        return self.size if self.finished == self.size else 0

    def deliver(self, update: Update) -> None:
        if _ends_a_completion(update):
            self.finished += 1
        self.updates.put_nowait(update)

    async def deltas(self) -> AsyncIterator[ChoiceDelta]:
        while self.taken < self.size:
            update = await self.updates.get()
            if isinstance(update, Exception):
                raise update
            yield update
            if _ends_a_completion(update):
                self.taken += 1


@dataclass(eq=False)
class _Ticket:
    """One sequence in the queue or the batch, with its place in its job."""

    sequence: Sequence
    index: int
    job: Job
    queued_at: float | None = field(default_factory=perf_counter)  # until its first token
    is_abandoned: bool = False


class Worker:
    """Runs every request's sequences in one batch.

    Only its own thread touches the scheduler, and a sequence from its admission until it is finished.
    """

    def __init__(self, model: "Model", work: Work, most_waiting: int, metrics: Metrics) -> None:
        self._model = model
        self._work = work
        self._leader = Leader(model.group)
        self.most_waiting = most_waiting
        self._metrics = metrics
        self._waiting: deque[_Ticket] = deque()
        self._running: list[_Ticket] = []
        self._jobs: set[Job] = set()
        self._changed = threading.Condition()
        self._is_stopping = False
        self._fatal_error: APIError | None = None
        self.places = model.plan.shape_for(work).max_seqs * model.plan.mesh.data
        metrics.waiting.set_function(lambda: len(self._waiting))
        metrics.running.set_function(lambda: len(self._running))

    def require_room(self, count: int) -> None:
        """Raises a 429 if too many completions would wait to run or be read. An empty queue takes any request."""
        if self._fatal_error:
            raise self._fatal_error
        beyond_places = len(self._waiting) + len(self._running) - self.places
        unsent = sum(job.unsent for job in self._jobs)
        is_full = beyond_places >= 0 and bool(self._waiting)
        waiting = unsent + max(0, beyond_places)
        if (is_full and waiting + count > self.most_waiting) or unsent >= self.most_waiting:
            raise APIError(
                429, f"{waiting} completions are waiting, and the limit is {self.most_waiting}. Try again soon."
            )

    @contextlib.contextmanager
    def running(self, sequences: list[Sequence], streams: bool) -> Iterator[Job]:
        """Queues the sequences as one job. Those that are unfinished on leaving give up their places."""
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
        """Runs steps until `stop`. A step that fails takes its cache with it, so a new engine follows.

        On several hosts the processes may no longer be in step after a failure, so it ends the server.
        """
        while not self._is_stopping:
            try:
                with self._model.group.watched():
                    self._run_engine(self._model.engine(self._work), loop)
            except Exception as error:
                api_error = as_api_error(error)
                if self._leader.has_followers:
                    self._fail(self._close(api_error), api_error, loop)
                    raise
                self._fail(self._take_failed(), api_error, loop)
        self._leader.stop()

    def _run_engine(self, engine: "Engine", loop: asyncio.AbstractEventLoop) -> None:
        self._leader.lead(engine)
        while self._refill(engine.scheduler):
            if not self._running:
                self._leader.heartbeat()
                continue
            engine.step()
            updates = self._collect()
            if updates:
                loop.call_soon_threadsafe(_deliver, updates)

    @staticmethod
    def _fail(tickets: list[_Ticket], error: APIError, loop: asyncio.AbstractEventLoop) -> None:
        loop.call_soon_threadsafe(_deliver, [(ticket, error) for ticket in tickets])

    def _close(self, error: APIError) -> list[_Ticket]:
        """Every ticket. Later requests are refused with the error."""
        with self._changed:
            self._fatal_error = error
            return [*self._running, *self._waiting]

    def _take_failed(self) -> list[_Ticket]:
        """The batch's tickets. If it has none, no engine could be made, and that fails the next that come."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._running or self._is_stopping)
            if not self._running:
                self._running = list(self._waiting)
                self._waiting = deque()
            failed = self._running
            self._running = []
        return failed

    def _refill(self, scheduler: "Scheduler") -> bool:
        """Drops abandoned sequences, waits for work and admits what fits. Returns whether to go on."""
        with self._changed:
            for ticket in [ticket for ticket in self._running if ticket.is_abandoned]:
                scheduler.remove(ticket.sequence)
                self._retire(ticket)
            timeout = SECONDS_BETWEEN_HEARTBEATS if self._leader.has_followers else None
            self._changed.wait_for(lambda: self._waiting or self._running or self._is_stopping, timeout)
            while self._waiting and scheduler.room:
                ticket = self._waiting.popleft()
                self._running.append(ticket)
                scheduler.add(ticket.sequence)
        return not self._is_stopping

    def _collect(self) -> list[tuple[_Ticket, Update]]:
        """The last step's updates. It retires the sequences that have finished."""
        updates: list[tuple[_Ticket, Update]] = []
        for ticket in self._running:
            sequence = ticket.sequence
            if sequence.error:  # it fails its own request, and no other
                is_clients = isinstance(sequence.error, InputError)
                updates.append((ticket, sequence.error if is_clients else as_api_error(sequence.error)))
                continue
            if not (sequence.new_tokens or sequence.finish_reason):  # still in prefill
                continue
            if ticket.queued_at:
                self._metrics.first_token_seconds.observe(perf_counter() - ticket.queued_at)
                ticket.queued_at = None
            if ticket.job.streams or sequence.finish_reason:
                delta = sequence.release_delta()
                if delta:
                    updates.append((ticket, (ticket.index, delta)))
        # Only now, so that a failure above leaves every ticket to be told of it.
        for ticket in [ticket for ticket in self._running if ticket.sequence.is_ended]:
            self._retire(ticket)
        return updates

    def _retire(self, ticket: _Ticket) -> None:
        self._running.remove(ticket)
        self._metrics.count_tokens(ticket.sequence)


def _ends_a_completion(update: Update) -> bool:
    if isinstance(update, Exception):
        return False
    _, delta = update
    return delta.finish_reason is not None


def _deliver(updates: Iterable[tuple[_Ticket, Update]]) -> None:
    for ticket, update in updates:
        ticket.job.deliver(update)

"""The thread that runs the batcher, and the queue in front of it."""

import asyncio
import contextlib
import logging
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING

from launcher.engine.completion import Draft, Piece
from launcher.errors import LaunchError
from launcher.mesh.shapes import Work
from launcher.server.metrics import Metrics
from launcher.server.refusal import Refusal

if TYPE_CHECKING:
    from launcher.engine.batcher import Batcher
    from launcher.engine.model import Model

log = logging.getLogger(__name__)

News = tuple[int, Piece] | Refusal  # a piece comes with its draft's place in the request


@dataclass(eq=False)
class _Ticket:
    draft: Draft
    index: int
    streams: bool
    news: "asyncio.Queue[News]"
    queued_at: float | None = field(default_factory=perf_counter)  # until its first token
    is_abandoned: bool = False


class Worker:
    """Only its own thread touches the batcher, and a draft from the time that it is admitted until it is finished."""

    def __init__(self, model: "Model", work: Work, most_waiting: int, metrics: Metrics) -> None:
        self._model, self._work, self._most_waiting, self._metrics = model, work, most_waiting, metrics
        self._waiting: deque[_Ticket] = deque()
        self._running: list[_Ticket] = []
        self._changed, self._is_stopping = threading.Condition(), False
        self._places = model.plan.shape_for(work).slots * model.plan.mesh.data
        metrics.waiting.set_function(lambda: len(self._waiting))
        metrics.running.set_function(lambda: len(self._running))

    def require_room(self, count: int) -> None:
        """An empty queue takes a request of any size."""
        waiting = len(self._waiting) + len(self._running) - self._places
        if waiting >= 0 and self._waiting and waiting + count > self._most_waiting:
            raise Refusal(
                429, f"{waiting} completions are waiting, and the limit is {self._most_waiting}. Try again soon."
            )

    @contextlib.contextmanager
    def running(self, drafts: list[Draft], streams: bool) -> Iterator["asyncio.Queue[News]"]:
        """Drafts that are unfinished on leaving give up their places."""
        news: asyncio.Queue[News] = asyncio.Queue()
        tickets = [_Ticket(draft, index, streams, news) for index, draft in enumerate(drafts)]
        with self._changed:
            self.require_room(len(tickets))
            self._waiting += tickets
            self._changed.notify()
        try:
            yield news
        finally:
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
            self._run_batcher(self._model.batcher(self._work), loop)

    def _run_batcher(self, batcher: "Batcher", loop: asyncio.AbstractEventLoop) -> None:
        try:
            while self._refill(batcher):
                batcher.step()
                if news := self._collect():
                    loop.call_soon_threadsafe(_deliver, news)
        except LaunchError as error:
            log.error("%s", error)
            failed, self._running = self._running, []
            loop.call_soon_threadsafe(_deliver, [(ticket, Refusal(500, str(error))) for ticket in failed])

    def _refill(self, batcher: "Batcher") -> bool:
        with self._changed:
            for ticket in [ticket for ticket in self._running if ticket.is_abandoned]:
                batcher.remove(ticket.draft)
                self._retire(ticket)
            self._changed.wait_for(lambda: self._waiting or self._running or self._is_stopping)
            while self._waiting and batcher.room:
                self._running.append(self._waiting.popleft())
                batcher.admit(self._running[-1].draft)
        return not self._is_stopping

    def _collect(self) -> list[tuple[_Ticket, News]]:
        news: list[tuple[_Ticket, News]] = []
        for ticket in list(self._running):
            draft = ticket.draft
            if draft.new_tokens or draft.finish_reason:
                if ticket.queued_at:
                    self._metrics.first_token_seconds.observe(perf_counter() - ticket.queued_at)
                    ticket.queued_at = None
                if (ticket.streams or draft.finish_reason) and (piece := draft.release_piece()):
                    news.append((ticket, (ticket.index, piece)))
            if draft.finish_reason:
                self._retire(ticket)
        return news

    def _retire(self, ticket: _Ticket) -> None:
        self._running.remove(ticket)
        self._metrics.count_tokens(ticket.draft)


def _deliver(news: Iterable[tuple[_Ticket, News]]) -> None:
    for ticket, item in news:
        ticket.news.put_nowait(item)

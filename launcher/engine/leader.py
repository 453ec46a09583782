"""Serving on several hosts: process 0 schedules, and the others run the batches that it sends."""

from typing import TYPE_CHECKING

from launcher.engine.scheduled_batch import ScheduledBatch
from launcher.runtime.process_group import ProcessGroup

if TYPE_CHECKING:
    from launcher.engine.core import Engine

# The others wait inside a collective, which would time out, and only a collective shows that one of them is lost.
SECONDS_BETWEEN_HEARTBEATS = 1
_HEARTBEAT = "heartbeat"
_STOP = "stop"


class Leader:
    """Process 0's side. For a process on its own it does nothing."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self.has_followers = group.cluster is not None

    def lead(self, engine: "Engine") -> None:
        """Has the others run each batch of this engine."""
        if self.has_followers:
            engine.before_running = lambda batch: self._group.broadcast(batch.to_json())

    def heartbeat(self) -> None:
        self._group.broadcast(_HEARTBEAT)

    def stop(self) -> None:
        self._group.broadcast(_STOP)


def follow(engine: "Engine", group: ProcessGroup) -> None:
    """Runs process 0's batches until it stops."""
    while (message := group.broadcast(None)) != _STOP:
        if message != _HEARTBEAT:
            with group.watched():
                engine.runner.execute(ScheduledBatch.from_json(message))

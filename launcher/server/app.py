"""Puts the server together, and runs it until a signal says to stop."""

import asyncio
import contextlib
import logging
import signal
import socket

from launcher.server.access import Access
from launcher.server.connections import Connections
from launcher.server.guard import guarded_runner
from launcher.server.listener import address_of
from launcher.server.metrics import Metrics
from launcher.server.routes import Routes
from launcher.server.served_model import ServedModel
from launcher.server.worker import Worker

log = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 600
_SECONDS_TO_SEND_ERRORS = 3


async def serve(
    served: ServedModel, listener: socket.socket, access: Access, metrics: Metrics, most_waiting: int
) -> None:
    """Serves until SIGTERM or Ctrl-C, and then finishes the requests in flight."""
    loop = asyncio.get_running_loop()
    worker = Worker(served.model, served.work, most_waiting, metrics)
    connections = Connections(most_waiting + worker.places)
    routes = Routes(served, worker, metrics, connections, has_api_key=access.api_key is not None)
    runner = guarded_runner(routes.table(), access, metrics, _SECONDS_TO_FINISH)
    await runner.setup()
    assert runner.server is not None
    working = asyncio.ensure_future(asyncio.to_thread(worker.run, loop))
    accepting = asyncio.ensure_future(connections.accept(listener, runner.server))
    watching = asyncio.ensure_future(connections.drop_stalled())
    try:
        stopping = _next_signal(loop)
        log.info("listening on %s", address_of(listener))
        await asyncio.wait([working, accepting, stopping], return_when=asyncio.FIRST_COMPLETED)
        accepting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await accepting
        listener.close()
        connections.hurry()
        finishing = asyncio.ensure_future(runner.cleanup())
        if not working.done():
            log.info("finishing the requests in flight; another signal ends them")
            await asyncio.wait([working, finishing], return_when=asyncio.FIRST_COMPLETED)
        if working.done():  # a host is lost, and the clients have yet to get their errors
            await asyncio.wait([finishing], timeout=_SECONDS_TO_SEND_ERRORS)
    finally:
        watching.cancel()
        worker.stop()
    await working


def _next_signal(loop: asyncio.AbstractEventLoop) -> "asyncio.Future[None]":
    """A future that the next SIGTERM or SIGINT completes. The signal after that has its usual effect."""
    received = loop.create_future()
    numbers = signal.SIGTERM, signal.SIGINT

    def receive() -> None:
        for number in numbers:
            loop.remove_signal_handler(number)
        received.set_result(None)

    for number in numbers:
        loop.add_signal_handler(number, receive)
    return received

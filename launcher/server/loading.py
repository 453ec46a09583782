"""Answers requests while the model loads, which would otherwise wait unanswered."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future

from aiohttp import web

from launcher.server.access import Access
from launcher.server.connections import Connections
from launcher.server.errors import APIError
from launcher.server.guard import RETRY_SOON, guarded_runner
from launcher.server.listener import address_of
from launcher.server.metrics import Metrics

log = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 0.5


@contextlib.contextmanager
def answering_while_loading(listener: socket.socket, access: Access, metrics: Metrics) -> Iterator[None]:
    """Serves the page, and 503 for all else, from a thread. Loading keeps the main one, where Ctrl-C lands."""
    loaded: Future[None] = Future()
    thread = threading.Thread(target=lambda: asyncio.run(_serve(listener, access, metrics, loaded)), daemon=True)
    thread.start()
    log.info("%s answers 503 until the model is loaded", address_of(listener))
    try:
        yield
    finally:
        loaded.set_result(None)
        thread.join()


async def _serve(listener: socket.socket, access: Access, metrics: Metrics, loaded: "Future[None]") -> None:
    routes = [web.get("/health", _health), web.route("*", "/{other:.*}", _refuse)]
    runner = guarded_runner(routes, access, metrics, _SECONDS_TO_FINISH)
    runner.app.on_response_prepare.append(_close_connection)
    await runner.setup()
    assert runner.server is not None
    connections = Connections(most_completions=0)
    accepting = asyncio.ensure_future(connections.accept(listener, runner.server))
    await asyncio.wrap_future(loaded)
    accepting.cancel()
    await connections.wait_until_closed(_SECONDS_TO_FINISH)  # a client that has just connected has yet to ask
    await runner.cleanup()


async def _close_connection(_request: web.Request, response: web.StreamResponse) -> None:
    """A connection that was kept would be cut when the real server takes over."""
    response.force_close()
    response.headers["Connection"] = "close"


async def _health(_request: web.Request) -> web.Response:
    return web.json_response({"status": "loading"}, status=503, headers=RETRY_SOON)


async def _refuse(_request: web.Request) -> web.Response:
    raise APIError(503, "the model is still loading. Try again soon.", code="model_loading")

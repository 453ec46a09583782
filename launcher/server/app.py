"""Puts the server together, and runs it until a signal says to stop."""

import asyncio
import contextlib
import logging
import signal
import socket
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.typedefs import Handler

from launcher.errors import brief
from launcher.mesh.shapes import Work
from launcher.server.access import Access
from launcher.server.connections import Connections
from launcher.server.errors import APIError, failure
from launcher.server.metrics import Metrics
from launcher.server.routes import MOST_BODY_BYTES, OPEN_PATHS, Routes
from launcher.server.worker import Worker

if TYPE_CHECKING:
    from launcher.engine.model import Model

log = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 600
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def application(routes: Routes, access: Access, metrics: Metrics) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            access.check(request, needs_key=request.path not in OPEN_PATHS)
            response = await handler(request)
        except Exception as error:
            api_error = _as_api_error(error, request)
            response = web.json_response(
                api_error.body(), status=api_error.status, headers=_HEADERS.get(api_error.status)
            )
        resource = request.match_info.route.resource
        metrics.requests.labels(resource.canonical if resource else "other", response.status).inc()
        return response

    app = web.Application(middlewares=[guard], client_max_size=MOST_BODY_BYTES)
    app.add_routes(routes.table())
    return app


def _as_api_error(error: Exception, request: web.Request) -> APIError:
    if isinstance(error, APIError):
        return error
    if isinstance(error, web.HTTPException):
        return APIError(error.status, f"there is no {request.method} {brief(request.path)}. Use POST /v1/completions.")
    return failure(error)


async def serve(
    model: "Model", name: str, work: Work, listener: socket.socket, access: Access, most_waiting: int
) -> None:
    loop, metrics, unheard = asyncio.get_running_loop(), Metrics(), logging.Logger("aiohttp")
    unheard.disabled = True  # it would quote malformed requests, and so prompts
    worker = Worker(model, work, most_waiting, metrics)
    connections = Connections(most_waiting + worker.places)
    app = application(Routes(model, name, worker, metrics, connections), access, metrics)
    runner = web.AppRunner(
        app, handler_cancellation=True, access_log=None, logger=unheard, shutdown_timeout=_SECONDS_TO_FINISH
    )
    await runner.setup()
    assert runner.server is not None
    working = asyncio.ensure_future(asyncio.to_thread(worker.run, loop))
    accepting = asyncio.ensure_future(connections.accept(listener, runner.server))
    watching = asyncio.ensure_future(connections.drop_stalled())
    try:
        stopping = _next_signal(loop)
        host, port = listener.getsockname()[:2]
        log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        await asyncio.wait([working, accepting, stopping], return_when=asyncio.FIRST_COMPLETED)
        accepting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await accepting
        listener.close()
        if not working.done():
            log.info("finishing the requests in flight; another signal ends them")
            connections.hurry()
            await asyncio.wait([working, asyncio.ensure_future(runner.cleanup())], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        worker.stop()
    await working


def _next_signal(loop: asyncio.AbstractEventLoop) -> "asyncio.Future[None]":
    received, numbers = loop.create_future(), (signal.SIGTERM, signal.SIGINT)

    def receive() -> None:
        for number in numbers:
            loop.remove_signal_handler(number)
        received.set_result(None)

    for number in numbers:
        loop.add_signal_handler(number, receive)
    return received

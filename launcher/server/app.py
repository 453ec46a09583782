"""Puts the server together, and runs it until a signal says to stop."""

import asyncio
import contextlib
import logging
import signal
import socket

from aiohttp import web
from aiohttp.typedefs import Handler

from launcher.errors import brief
from launcher.server.access import Access
from launcher.server.connections import Connections
from launcher.server.errors import APIError, as_api_error
from launcher.server.metrics import Metrics
from launcher.server.routes import OPEN_PATHS, Routes
from launcher.server.served_model import ServedModel
from launcher.server.transfer import MOST_BODY_BYTES
from launcher.server.worker import Worker

log = logging.getLogger(__name__)

_SECONDS_TO_FINISH = 600
_SECONDS_TO_SEND_ERRORS = 3
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def application(routes: Routes, access: Access, metrics: Metrics) -> web.Application:
    """The routes, behind a guard that checks access, turns errors into responses and counts requests."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            access.check(request, needs_key=request.path not in OPEN_PATHS)
            response = await handler(request)
        except Exception as error:
            response = _error_response(error, request)
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "other"
        metrics.requests.labels(route, response.status).inc()
        return response

    app = web.Application(middlewares=[guard], client_max_size=MOST_BODY_BYTES)
    app.add_routes(routes.table())
    return app


def _error_response(error: Exception, request: web.Request) -> web.Response:
    if isinstance(error, web.HTTPException):  # the router's 404 or 405
        error = APIError(error.status, f"there is no {request.method} {brief(request.path)}. Use POST /v1/completions.")
    api_error = as_api_error(error)
    return web.json_response(api_error.body(), status=api_error.status, headers=_HEADERS.get(api_error.status))


def _runner(app: web.Application) -> web.AppRunner:
    silent = logging.Logger("aiohttp")
    silent.disabled = True  # it would quote malformed requests, and so prompts
    return web.AppRunner(
        app, handler_cancellation=True, access_log=None, logger=silent, shutdown_timeout=_SECONDS_TO_FINISH
    )


async def serve(served: ServedModel, listener: socket.socket, access: Access, most_waiting: int) -> None:
    """Serves until SIGTERM or Ctrl-C, and then finishes the requests in flight."""
    loop = asyncio.get_running_loop()
    metrics = Metrics()
    worker = Worker(served.model, served.work, most_waiting, metrics)
    connections = Connections(most_waiting + worker.places)
    routes = Routes(served, worker, metrics, connections, has_api_key=access.api_key is not None)
    runner = _runner(application(routes, access, metrics))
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

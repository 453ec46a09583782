"""What every request passes through, whether or not the model is loaded."""

import logging
import time
from collections.abc import Iterable

from aiohttp import web
from aiohttp.typedefs import Handler

from launcher.errors import brief
from launcher.server.access import Access, is_preflight
from launcher.server.access_log import HUNG_UP, AccessLog
from launcher.server.errors import APIError, as_api_error
from launcher.server.metrics import Metrics
from launcher.server.page_routes import PAGE_PATHS, page_routes
from launcher.server.transfer import MOST_BODY_BYTES

_OPEN_PATHS = {*PAGE_PATHS, "/health"}  # they tell nothing about the model, so they need no key
RETRY_SOON = {"Retry-After": "1"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: RETRY_SOON, 503: RETRY_SOON}


def guarded_runner(
    routes: Iterable[web.RouteDef], access: Access, metrics: Metrics, seconds_to_finish: float
) -> web.AppRunner:
    """The page and these routes, behind a guard that checks access, turns errors into responses and logs requests."""
    access_log = AccessLog()

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        started = time.monotonic()
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "other"
        try:
            response = await _respond(request, handler, access)
        except BaseException:  # the handler was cancelled
            access_log.write(request, route, HUNG_UP, time.monotonic() - started)
            raise
        metrics.requests.labels(route, response.status).inc()
        access_log.write(request, route, response.status, time.monotonic() - started)
        return response

    async def add_cors_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(access.cors_headers(request))

    app = web.Application(middlewares=[guard], client_max_size=MOST_BODY_BYTES)
    app.on_response_prepare.append(add_cors_headers)
    app.add_routes([*page_routes(), *routes])
    silent = logging.Logger("aiohttp")
    silent.disabled = True  # it would quote malformed requests, and so prompts
    return web.AppRunner(
        app, handler_cancellation=True, access_log=None, logger=silent, shutdown_timeout=seconds_to_finish
    )


async def _respond(request: web.Request, handler: Handler, access: Access) -> web.StreamResponse:
    try:
        if is_preflight(request):
            access.check(request, needs_key=False)
            return web.Response(status=204)
        access.check(request, needs_key=request.path not in _OPEN_PATHS)
        return await handler(request)
    except web.HTTPException as error:  # the router's 404 or 405
        message = f"there is no {request.method} {brief(request.path)}. Use POST /v1/completions."
        return _error_response(APIError(error.status, message))
    except Exception as error:
        return _error_response(as_api_error(error))


def _error_response(error: APIError) -> web.Response:
    return web.json_response(error.body(), status=error.status, headers=_HEADERS.get(error.status))

"""Each URL's handler."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from launcher.devices.device import summarize
from launcher.engine.outputs import CompletionDelta
from launcher.server.connections import Connections
from launcher.server.errors import APIError, failure
from launcher.server.metrics import Metrics
from launcher.server.request import CompletionRequest, parse_completion, parse_mtj_completion
from launcher.server.response import CompletionResponse, TokenNames
from launcher.server.worker import Worker

if TYPE_CHECKING:
    from launcher.engine.model import Model

MOST_BODY_BYTES = 4 << 20
_SECONDS_FOR_A_BODY = 30
_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
OPEN_PATHS = {*_PAGE, "/health"}  # they tell nothing about the model, so they need no key


class Routes:
    def __init__(self, model: "Model", name: str, worker: Worker, metrics: Metrics, connections: Connections) -> None:
        self._model, self._name, self._worker, self._metrics = model, name, worker, metrics
        self._connections = connections
        self._token_names, self._started = TokenNames(model.vocabulary.tokenizer), int(time.time())

    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self._completions),
            web.post("/complete", self._complete),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._one_model),
            web.get("/health", self._health),
            web.get("/metrics", self._report_metrics),
            *(web.get(path, self._page) for path in _PAGE),
        ]

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        body = await self._body(request)
        with self._connections.busy(request):
            parsed = await asyncio.to_thread(parse_completion, body, self._model)
            sequences = await asyncio.to_thread(parsed.sequences, self._model)
            reply = CompletionResponse(parsed, sequences, self._name, self._token_names)
            with self._worker.running(sequences, parsed.stream) as job:
                if parsed.stream:
                    return await _stream(request, parsed, reply, job.deltas())
                deltas = sorted([each async for each in job.deltas()], key=lambda each: each[0])
                text = await asyncio.to_thread(lambda: json.dumps(reply.of(deltas, with_usage=True)))
                return await _sent(request, web.json_response(text=text))

    async def _complete(self, request: web.Request) -> web.Response:
        body = await self._body(request)
        with self._connections.busy(request):
            parsed = await asyncio.to_thread(parse_mtj_completion, body, self._model)
            with self._worker.running(parsed.sequences(self._model), streams=False) as job:
                ((_, delta),) = [each async for each in job.deltas()]
            return web.json_response({"completion": delta.text})

    async def _body(self, request: web.Request) -> bytes:
        self._worker.require_room(1)
        too_large = f"the body is over the limit of {MOST_BODY_BYTES >> 20} MiB. Split the request."
        if (request.content_length or 0) > MOST_BODY_BYTES:
            raise APIError(413, too_large)
        try:
            return await asyncio.wait_for(request.read(), _SECONDS_FOR_A_BODY)
        except web.HTTPRequestEntityTooLarge:
            raise APIError(413, too_large) from None
        except TimeoutError:
            raise APIError(408, f"the body took over {_SECONDS_FOR_A_BODY} s to arrive. Send it again.") from None
        except (web.RequestPayloadError, ConnectionError):
            raise APIError(400, "the body is cut off, or wrongly encoded. Send it again.") from None

    def _description(self) -> dict[str, Any]:
        plan = self._model.plan
        openai = {"id": self._name, "object": "model", "created": self._started, "owned_by": "launch"}
        return openai | {"context": plan.demand.context, "devices": summarize(plan.devices), "mesh": vars(plan.mesh)}

    async def _models(self, _request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._description()]})

    async def _one_model(self, request: web.Request) -> web.Response:
        if request.match_info["name"] != self._name:
            raise APIError(404, f"the only model here is {self._name!r}.", "model", "model_not_found")
        return web.json_response(self._description())

    async def _health(self, _request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _report_metrics(self, _request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _page(self, request: web.Request) -> web.Response:
        name, kind = _PAGE[request.path]
        headers = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}
        return web.Response(
            text=(files("launcher.server") / "page" / name).read_text("utf-8"), content_type=kind, headers=headers
        )


async def _sent(request: web.Request, response: web.Response) -> web.Response:
    """Waits until the client has taken it, so that an answer that nobody reads still counts against the queue."""
    with contextlib.suppress(ConnectionError):  # the client has hung up
        await response.prepare(request)
        await response.write_eof()
    return response


async def _stream(
    request: web.Request,
    parsed: CompletionRequest,
    reply: CompletionResponse,
    deltas: AsyncIterator[tuple[int, CompletionDelta]],
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    async def send(event: dict[str, Any]) -> None:
        await response.write(f"data: {json.dumps(event)}\n\n".encode())

    with contextlib.suppress(ConnectionError):  # the client has hung up
        await response.prepare(request)
        try:
            async for delta in deltas:
                await send(reply.of([delta], with_usage=False))
            if parsed.streams_usage:
                await send(reply.of([], with_usage=True))
        except ConnectionError:
            raise
        except Exception as error:  # the status has gone out already
            await send((error if isinstance(error, APIError) else failure(error)).body())
        await response.write_eof(b"data: [DONE]\n\n")
    return response

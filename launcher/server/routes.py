"""Each URL's handler."""

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from launcher.devices.device import summarize
from launcher.server import tokenization
from launcher.server.connections import Connections
from launcher.server.errors import APIError
from launcher.server.metrics import Metrics
from launcher.server.page_routes import PAGE_PATHS, page_routes
from launcher.server.pools import Pool
from launcher.server.request import parse_completion, parse_mtj_completion
from launcher.server.response import CompletionResponse
from launcher.server.served_model import ServedModel
from launcher.server.token_names import TokenNames
from launcher.server.transfer import read_body, send_events, send_json
from launcher.server.worker import Job, Worker

OPEN_PATHS = {*PAGE_PATHS, "/health"}  # they tell nothing about the model, so they need no key


class Routes:
    """The handlers, for one model that clients know as `name`."""

    def __init__(
        self, served: ServedModel, worker: Worker, metrics: Metrics, connections: Connections, has_api_key: bool
    ) -> None:
        self._served = served
        self._model = served.model
        self._name = served.name
        self._tokenizing = Pool("for the tokenizer", 1, 256)
        self._worker = worker
        self._metrics = metrics
        self._connections = connections
        self._has_api_key = has_api_key
        self._token_names = TokenNames(served.model.vocabulary.tokenizer)
        self._started = int(time.time())

    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self._completions),
            web.post("/complete", self._mtj_completion),
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.get("/tokenizer_info", self._tokenizer_info),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._one_model),
            web.get("/health", self._health),
            web.get("/metrics", self._report_metrics),
            *page_routes(),
        ]

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        self._worker.require_room(1)  # before a body takes memory
        content = await read_body(request)
        with self._connections.busy(request) as connection:
            parsed = await asyncio.to_thread(parse_completion, content, self._model)
            scope = self._cache_scope(connection, parsed.prompt_cache_key)
            sequences = await asyncio.to_thread(parsed.sequences, self._model, scope)
            response = CompletionResponse(parsed, sequences, self._name, self._token_names)
            with self._worker.running(sequences, parsed.stream) as job:
                if parsed.stream:
                    return await send_events(request, _events(job, response, parsed.streams_usage))
                return await send_json(request, await _whole_body(job, response))

    async def _mtj_completion(self, request: web.Request) -> web.Response:
        self._worker.require_room(1)
        content = await read_body(request)
        with self._connections.busy(request) as connection:
            parsed = await asyncio.to_thread(parse_mtj_completion, content, self._model)
            sequences = parsed.sequences(self._model, self._cache_scope(connection))
            with self._worker.running(sequences, streams=False) as job:
                texts = [delta.text async for _, delta in job.deltas()]
            return web.json_response({"completion": "".join(texts)})

    async def _tokenize(self, request: web.Request) -> web.Response:
        return await self._use_tokenizer(request, tokenization.tokenize)

    async def _detokenize(self, request: web.Request) -> web.Response:
        return await self._use_tokenizer(request, tokenization.detokenize)

    async def _use_tokenizer(
        self, request: web.Request, answer: Callable[[bytes, ServedModel], dict[str, Any]]
    ) -> web.Response:
        self._tokenizing.require_room()
        content = await read_body(request)
        with self._connections.busy(request):
            text = await self._tokenizing.run(lambda: json.dumps(answer(content, self._served)))
            return await send_json(request, text)

    async def _tokenizer_info(self, _request: web.Request) -> web.Response:
        return web.json_response(tokenization.tokenizer_info(self._served))

    def _cache_scope(self, connection: int, prompt_cache_key: str | None = None) -> str:
        """Whose pages a request may reuse. `cached_tokens` and the time taken would tell it what others had sent."""
        if prompt_cache_key:
            return f"prompt_cache_key {hashlib.sha256(ascii(prompt_cache_key).encode()).hexdigest()}"
        return "API key" if self._has_api_key else f"connection {connection}"  # the server has only one key

    def _description(self) -> dict[str, Any]:
        """OpenAI's model object, with our additions last."""
        plan = self._model.plan
        return {
            "id": self._name,
            "object": "model",
            "created": self._started,
            "owned_by": "launch",
            "context": plan.demand.context,
            "devices": summarize(plan.devices),
            "mesh": vars(plan.mesh),
        }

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


async def _events(job: Job, response: CompletionResponse, with_usage: bool) -> AsyncIterator[dict[str, Any]]:
    async for delta in job.deltas():
        yield response.body([delta], with_usage=False)
    if with_usage:
        yield response.body([], with_usage=True)


async def _whole_body(job: Job, response: CompletionResponse) -> str:
    deltas = [delta async for delta in job.deltas()]
    deltas.sort(key=lambda delta: delta[0])  # they came as their sequences finished
    return await asyncio.to_thread(lambda: json.dumps(response.body(deltas, with_usage=True)))

"""Each URL's handler."""

import asyncio
import hashlib
import json
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from launcher.devices.device import summarize
from launcher.server import tokenization
from launcher.server.bodies import ChatBody, CompletionBody, GenerationBody
from launcher.server.chat_response import ChatResponse
from launcher.server.connections import Connections
from launcher.server.embeddings import Embedder, embedding_request
from launcher.server.errors import APIError, input_errors_named
from launcher.server.messages import encode_conversation
from launcher.server.metrics import Metrics
from launcher.server.parameters import Parameters, parse_parameters
from launcher.server.pools import Pool
from launcher.server.request import CompletionRequest, chat_request, completion_request, mtj_request
from launcher.server.response import CompletionResponse, Response
from launcher.server.served_model import ServedModel
from launcher.server.transfer import read_body, send_events, send_json
from launcher.server.worker import Job, Worker


class Routes:
    """The handlers, for one model."""

    def __init__(
        self, served: ServedModel, worker: Worker, metrics: Metrics, connections: Connections, has_api_key: bool
    ) -> None:
        self._served = served
        self._worker = worker
        self._metrics = metrics
        self._connections = connections
        self._has_api_key = has_api_key
        self._started = int(time.time())
        self._embedder = Embedder(served, worker.most_waiting)
        self._tokenizing = Pool("for the tokenizer", 2, worker.most_waiting)
        self._rendering = Pool("for the chat template", 2, worker.most_waiting)
        self._compiling = Pool("for a schema or regular expression to compile", 2, worker.most_waiting)

    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/completions", self._completions),
            web.post("/v1/chat/completions", self._chat_completions),
            web.post("/v1/embeddings", self._embeddings),
            web.post("/complete", self._mtj_completion),
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.get("/tokenizer_info", self._tokenizer_info),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._one_model),
            web.get("/health", self._health),
            web.get("/metrics", self._report_metrics),
        ]

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        self._worker.require_room(1)  # before a body takes memory
        content = await read_body(request)
        with self._connections.busy(request) as connection:
            parameters = await asyncio.to_thread(parse_parameters, CompletionBody, content)
            prepare = partial(completion_request, parameters, self._served)
            return await self._generate(request, connection, parameters, prepare, CompletionResponse)

    async def _chat_completions(self, request: web.Request) -> web.StreamResponse:
        self._served.require_chat_template()
        self._worker.require_room(1)
        content = await read_body(request)
        with self._connections.busy(request) as connection:
            parameters = await asyncio.to_thread(parse_parameters, ChatBody, content)
            prompt = await self._rendering.run(partial(encode_conversation, parameters.body, self._served))
            prepare = partial(chat_request, parameters, prompt, self._served)
            return await self._generate(request, connection, parameters, prepare, ChatResponse)

    async def _generate(
        self,
        request: web.Request,
        connection: int,
        parameters: Parameters[GenerationBody],
        prepare: Callable[[], CompletionRequest],
        form: type[Response],
    ) -> web.StreamResponse:
        body = parameters.body
        prepared = await (self._compiling.run(prepare) if body.has_grammar else asyncio.to_thread(prepare))
        scope = self._cache_scope(connection, body.prompt_cache_key)
        sequences = await asyncio.to_thread(prepared.sequences, self._served.model, scope)
        response = form(prepared, sequences, self._served)
        with self._worker.running(sequences, body.stream) as job:
            if body.stream:
                with_usage = bool(body.stream_options.get("include_usage"))
                return await send_events(request, _events(job, parameters, response, with_usage))
            return await send_json(request, await _whole_body(job, parameters, response))

    async def _mtj_completion(self, request: web.Request) -> web.Response:
        self._worker.require_room(1)
        content = await read_body(request)
        model = self._served.model
        with self._connections.busy(request) as connection:
            prepared = await asyncio.to_thread(mtj_request, content, model)
            sequences = prepared.sequences(model, self._cache_scope(connection))
            with self._worker.running(sequences, streams=False) as job, input_errors_named({}, None):
                texts = [delta.text async for _, delta in job.deltas()]
            return web.json_response({"completion": "".join(texts)})

    async def _embeddings(self, request: web.Request) -> web.Response:
        self._embedder.require_room(1)
        content = await read_body(request)
        with self._connections.busy(request):
            prepared = await self._tokenizing.run(partial(embedding_request, content, self._served))
            with self._embedder.queued(prepared):
                text = await self._embedder.response(prepared)
                self._metrics.count_embedded(prepared.tokens)
                return await send_json(request, text)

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
        plan = self._served.model.plan
        return {
            "id": self._served.name,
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
        if request.match_info["name"] != self._served.name:
            raise APIError(404, f"the only model here is {self._served.name!r}.", "model", "model_not_found")
        return web.json_response(self._description())

    async def _health(self, _request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _report_metrics(self, _request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})


async def _events(
    job: Job, parameters: Parameters[GenerationBody], response: Response, with_usage: bool
) -> AsyncIterator[dict[str, Any]]:
    for event in response.opening_events():
        yield event
    with parameters.errors_named(None):
        async for delta in job.deltas():
            yield response.body([delta], with_usage=False)
    if with_usage:
        yield response.body([], with_usage=True)


async def _whole_body(job: Job, parameters: Parameters[GenerationBody], response: Response) -> str:
    with parameters.errors_named(None):
        deltas = [delta async for delta in job.deltas()]
    deltas.sort(key=lambda delta: delta[0])  # they came as their sequences finished
    return await asyncio.to_thread(lambda: json.dumps(response.body(deltas, with_usage=True)))

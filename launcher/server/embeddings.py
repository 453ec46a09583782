"""OpenAI's `POST /v1/embeddings`: the mean of each input's last hidden states."""

import base64
import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from launcher.sampling_params import SamplingParams
from launcher.server.bodies import EmbeddingBody
from launcher.server.errors import APIError, input_errors_named
from launcher.server.json_bodies import parse_body
from launcher.server.pools import Pool
from launcher.server.request import prompts_in
from launcher.server.served_model import ServedModel
from launcher.server.uncomputed import refuse_unsupported

MOST_INPUTS = 128
_TOKENS_A_TURN = 256  # requests take turns, and one whose client has gone gets no more


@dataclass(frozen=True)
class EmbeddingRequest:
    inputs: list[list[int]]
    is_base64: bool

    @property
    def tokens(self) -> int:
        return sum(map(len, self.inputs))


def embedding_request(content: bytes, served: ServedModel) -> EmbeddingRequest:
    model = served.model
    if model.group.cluster:
        message = "embeddings are not served from several hosts. Start a server on one host for them."
        raise APIError(400, message, code="unsupported_on_several_hosts")
    body = parse_body(EmbeddingBody, content)
    width = model.executor.spec.width
    if body.dimensions not in (None, width):
        refuse_unsupported("dimensions", body.dimensions, width)
    inputs = prompts_in("input", body.input)
    if len(inputs) > MOST_INPUTS:
        raise APIError(413, f"input has {len(inputs):,} entries, but the limit is {MOST_INPUTS}. Split it.", "input")
    if "" in inputs or [] in inputs:
        raise APIError(400, "input has an empty entry, which has no tokens to take the mean of.", "input")
    with input_errors_named({"truncate": "truncate"}, "input"):
        processor = model.input_processor(SamplingParams(max_new_tokens=0, truncate=body.truncate))
        return EmbeddingRequest([processor.encode(each) for each in inputs], body.encoding_format == "base64")


class Embedder:
    """Computes embeddings in a thread beside the engine's, a few inputs at a time, so a small cache is enough."""

    def __init__(self, served: ServedModel, most_waiting: int) -> None:
        self._served = served
        self._most_waiting = most_waiting
        self._waiting = 0  # inputs, until their response is sent
        self._pool = Pool("for embeddings", 1, most_waiting)

    def require_room(self, count: int) -> None:
        """Raises a 429 if too many inputs would wait. An empty queue takes any request."""
        if self._waiting and self._waiting + count > self._most_waiting:
            message = f"{self._waiting} inputs are waiting, and the limit is {self._most_waiting}. Try again soon."
            raise APIError(429, message)

    @contextlib.contextmanager
    def queued(self, request: EmbeddingRequest) -> Iterator[None]:
        self.require_room(len(request.inputs))
        self._waiting += len(request.inputs)
        try:
            yield
        finally:
            self._waiting -= len(request.inputs)

    async def response(self, request: EmbeddingRequest) -> str:
        """The response's JSON."""
        entries: list[str] = []
        for inputs in _turns(request.inputs):
            entries += await self._pool.run(partial(self._entries, inputs, len(entries), request.is_base64))
        usage = json.dumps({"prompt_tokens": request.tokens, "total_tokens": request.tokens})
        name = json.dumps(self._served.name)
        return f'{{"object": "list", "data": [{", ".join(entries)}], "model": {name}, "usage": {usage}}}'

    def _entries(self, inputs: list[list[int]], first_index: int, is_base64: bool) -> list[str]:
        """Each input's JSON. Writing all of a response's numbers at once would hold Python's lock for long."""
        entries = []
        for index, vector in enumerate(self._served.model.embed(inputs), first_index):
            entries.append(
                json.dumps({"object": "embedding", "index": index, "embedding": _encoded(vector, is_base64)})
            )
        return entries


def _turns(inputs: list[list[int]]) -> Iterator[list[list[int]]]:
    turn: list[list[int]] = []
    for tokens in inputs:
        if turn and sum(map(len, turn)) + len(tokens) > _TOKENS_A_TURN:
            yield turn
            turn = []
        turn.append(tokens)
    yield turn


def _encoded(vector: np.ndarray, is_base64: bool) -> Any:
    if is_base64:
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()

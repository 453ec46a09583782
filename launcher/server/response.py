"""Writes completions in OpenAI's form."""

import time
import uuid
from abc import ABC, abstractmethod
from functools import cache
from typing import Any, ClassVar

from launcher.engine.outputs import CompletionDelta, TokenScore
from launcher.engine.sequence import Sequence
from launcher.server.request import CompletionRequest
from launcher.server.served_model import ServedModel
from launcher.server.special_text import SpecialTextFilter

ChoiceDelta = tuple[int, CompletionDelta]  # with the index of its choice in the response


class Response(ABC):
    """The response to one request, whole or as the events of a stream.

    Of a running sequence it reads only the prompt and the prompt's scores, which are final by its first delta.
    """

    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    EVENT_OBJECT: ClassVar[str]

    def __init__(self, request: CompletionRequest, sequences: list[Sequence], served: ServedModel) -> None:
        self._request = request
        self._sequences = sequences
        self._served = served
        self._head = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": self.EVENT_OBJECT if request.body.stream else self.WHOLE_OBJECT,
            "created": int(time.time()),
            "model": served.name,
        }
        self._skipped = served.special_texts if request.body.skip_special_tokens else {}
        self._filters: dict[int, SpecialTextFilter] = {}  # of each choice that has begun
        self._new_tokens = 0

    def body(self, deltas: list[ChoiceDelta], *, with_usage: bool) -> dict[str, Any]:
        """The JSON object that carries these deltas."""
        choices = [self._whole_choice(index, delta) for index, delta in deltas]
        usage = self._usage() if with_usage else None
        return {**self._head, "choices": choices, "usage": usage}

    def opening_events(self) -> list[dict[str, Any]]:
        """The events that start a stream, before any token."""
        return []

    @abstractmethod
    def _choice(self, index: int, delta: CompletionDelta, is_first: bool) -> dict[str, Any]:
        """A choice's text and `logprobs`."""

    def _whole_choice(self, index: int, delta: CompletionDelta) -> dict[str, Any]:
        is_first = index not in self._filters
        if is_first:
            self._filters[index] = SpecialTextFilter(self._skipped)
        self._new_tokens += len(delta.scores)
        return {
            "index": index,
            **self._choice(index, self._filters[index].apply(delta), is_first),
            "token_ids": [score.token for score in delta.scores],
            "finish_reason": delta.finish_reason,
        }

    def _usage(self) -> dict[str, Any]:
        first_samples = self._sequences[:: self._request.processor.params.samples]  # a prompt counts once
        prompt_tokens = sum(len(sequence.prompt) for sequence in first_samples)
        cached_tokens = sum(sequence.num_reused for sequence in first_samples)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": prompt_tokens + self._new_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


class CompletionResponse(Response):
    """The response to `POST /v1/completions`."""

    ID_PREFIX = "cmpl"
    WHOLE_OBJECT = "text_completion"
    EVENT_OBJECT = "text_completion"

    def __init__(self, request: CompletionRequest, sequences: list[Sequence], served: ServedModel) -> None:
        super().__init__(request, sequences, served)
        self._token_names = served.token_names
        self._prompt_characters: dict[int, int] = {}  # of each choice that has begun
        self._detokenize = cache(served.token_names.detokenize)  # a prompt's samples share it

    def _choice(self, index: int, delta: CompletionDelta, is_first: bool) -> dict[str, Any]:
        sequence = self._sequences[index]
        text = delta.text
        scores = delta.scores
        offsets: list[int] = []
        if is_first:
            prompt_text, prompt_offsets = self._prompt_text(index)
            self._prompt_characters[index] = len(prompt_text)
            if self._request.echo:
                text = prompt_text + text
                unscored_first = TokenScore(sequence.prompt[0], 0, (), ())
                scores = [unscored_first, *sequence.prompt_scores, *scores]
                offsets = prompt_offsets
        offsets += [self._prompt_characters[index] + offset for offset in delta.offsets]
        return {"text": text, "logprobs": self._logprobs(scores, offsets) if sequence.params.logprobs else None}

    def _prompt_text(self, index: int) -> tuple[str, list[int]]:
        """The text of a choice's prompt and each token's offset in it, or nothing if the response shows neither."""
        sequence = self._sequences[index]
        if not (self._request.echo or sequence.params.logprobs):
            return "", []
        start_length = self._request.start_lengths[index // sequence.params.samples]  # a start token has no text
        text, offsets = self._detokenize(tuple(sequence.prompt[start_length:]))
        return text, [0] * start_length + offsets

    def _logprobs(self, scores: list[TokenScore], offsets: list[int]) -> dict[str, Any]:
        """A choice's `logprobs`. The first token of a prompt follows nothing, so its values are null."""
        return {
            "tokens": [self._token_names.name(score.token) for score in scores],
            "token_logprobs": [score.logprob if score.likeliest else None for score in scores],
            "top_logprobs": [self._top_logprobs(score) if score.likeliest else None for score in scores],
            "text_offset": offsets,
        }

    def _top_logprobs(self, score: TokenScore) -> dict[str, float]:
        """The likeliest tokens at one position, and the token that is there."""
        name = self._token_names.name
        likeliest = score.likeliest[: self._request.processor.params.top_logprobs]
        top = {name(token): logprob for token, logprob in zip(likeliest, score.their_logprobs, strict=False)}
        top[name(score.token)] = score.logprob
        return top

"""Writes completions in OpenAI's form."""

import time
import uuid
from functools import cache
from typing import Any

from tokenizers import Tokenizer

from launcher.engine.outputs import CompletionDelta, TokenScore
from launcher.engine.sequence import Sequence
from launcher.server.request import CompletionRequest
from launcher.tokenizer.detokenizer import Detokenizer
from launcher.tokenizer.loading import token_bytes


class TokenNames:
    """Gives each token a name of its own, since names are the keys of `top_logprobs`."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer
        self.name = cache(self._name)

    def _name(self, token: int) -> str:
        text: str = self.tokenizer.decode([token], skip_special_tokens=False) if self.tokenizer else ""
        if self.tokenizer and "\ufffd" in text:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes(self.tokenizer.id_to_token(token) or ""))
        return text or f"token_id:{token}"

    def spelt(self, tokens: tuple[int, ...]) -> tuple[str, list[int]]:
        """The text, and where each token starts in it."""
        if self.tokenizer is None:
            return "", [0] * len(tokens)
        stream = Detokenizer(self.tokenizer, ())
        for token in tokens:
            stream.add(token)
        stream.close()
        return stream.text, stream.offsets[: len(tokens)]


class CompletionResponse:
    """To one request. Of a running draft it reads only the prompt and its scores, which are final by then."""

    def __init__(
        self, request: CompletionRequest, sequences: list[Sequence], model_name: str, token_names: TokenNames
    ) -> None:
        self._request, self._sequences, self._token_names = request, sequences, token_names
        self._head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion", "created": int(time.time())}
        self._head["model"] = model_name
        self._prompt_characters: dict[int, int] = {}  # of each choice that has begun
        self._new_tokens = 0
        self._spelt = cache(token_names.spelt)  # a prompt's samples share it

    def of(self, deltas: list[tuple[int, CompletionDelta]], *, with_usage: bool) -> dict[str, Any]:
        choices = [self._choice(index, delta) for index, delta in deltas]
        return self._head | {"choices": choices, "usage": self._usage() if with_usage else None}

    def _usage(self) -> dict[str, Any]:
        firsts = self._sequences[:: self._request.processor.params.samples]
        read = sum(sequence.prompt_length for sequence in firsts)
        counts = {"prompt_tokens": read, "completion_tokens": self._new_tokens, "total_tokens": read + self._new_tokens}
        return counts | {"prompt_tokens_details": {"cached_tokens": sum(sequence.reused for sequence in firsts)}}

    def _choice(self, index: int, delta: CompletionDelta) -> dict[str, Any]:
        request, sequence = self._request, self._sequences[index]
        text, offsets, scores = "", list[int](), list[TokenScore]()
        if index not in self._prompt_characters:
            is_needed = request.echo or sequence.params.logprobs
            added = request.start_lengths[index // sequence.params.samples]  # a start token has no text
            prompt = self._spelt(tuple(sequence.tokens[added : sequence.prompt_length]) if is_needed else ())
            self._prompt_characters[index] = len(prompt[0])
            if request.echo:
                text, offsets = prompt[0], [0] * added + prompt[1]
                scores = [TokenScore(sequence.tokens[0], 0, (), ()), *sequence.prompt_scores]
        offsets += (self._prompt_characters[index] + offset for offset in delta.offsets)
        self._new_tokens += len(delta.scores)
        return {
            "index": index,
            "text": text + delta.text,
            "token_ids": [score.token for score in delta.scores],
            "logprobs": self._logprobs([*scores, *delta.scores], offsets) if sequence.params.logprobs else None,
            "finish_reason": delta.finish_reason,
        }

    def _logprobs(self, scores: list[TokenScore], offsets: list[int]) -> dict[str, Any]:
        """The first token of a prompt follows nothing, so it has none."""
        name, count = self._token_names.name, self._request.alternatives

        def top(score: TokenScore) -> dict[str, float]:
            listed = zip(map(name, score.likeliest[:count]), score.their_logprobs, strict=False)
            return dict(listed) | {name(score.token): score.logprob}

        return {
            "tokens": [name(score.token) for score in scores],
            "token_logprobs": [score.logprob if score.likeliest else None for score in scores],
            "top_logprobs": [top(score) if score.likeliest else None for score in scores],
            "text_offset": offsets,
        }

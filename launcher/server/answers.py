"""Writes completions in OpenAI's form."""

import time
import uuid
from collections.abc import Sequence
from functools import cache
from typing import Any

from tokenizers import Tokenizer

from launcher.checkpoints.tokenizer import token_bytes
from launcher.engine.completion import Draft, Piece, TokenScore
from launcher.engine.text import TextStream
from launcher.server.orders import Order


class Spelling:
    """Gives each token a name of its own, since names are the keys of `top_logprobs`."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer
        self.name = cache(self._name)

    def _name(self, token: int) -> str:
        text: str = self.tokenizer.decode([token], skip_special_tokens=False) if self.tokenizer else ""
        if self.tokenizer and "\ufffd" in text:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes(self.tokenizer.id_to_token(token) or ""))
        return text or f"token_id:{token}"

    def spelt(self, tokens: Sequence[int]) -> tuple[str, list[int]]:
        """The text, and where each token starts in it."""
        if self.tokenizer is None:
            return "", [0] * len(tokens)
        stream = TextStream(self.tokenizer, ())
        for token in tokens:
            stream.add(token)
        stream.close()
        return stream.text, stream.offsets[: len(tokens)]


class Answer:
    """To one request. Of a running draft it reads only the prompt and its scores, which are final by then."""

    def __init__(self, order: Order, drafts: Sequence[Draft], model_name: str, spelling: Spelling) -> None:
        self._order, self._drafts, self._spelling = order, drafts, spelling
        self._head = {"id": f"cmpl-{uuid.uuid4().hex}", "object": "text_completion", "created": int(time.time())}
        self._head["model"] = model_name
        self._prompt_characters: dict[int, int] = {}  # of each choice that has begun
        self._new_tokens = 0
        self._spelt = cache(spelling.spelt)  # a prompt's samples share it

    def of(self, pieces: Sequence[tuple[int, Piece]], *, with_usage: bool) -> dict[str, Any]:
        choices = [self._choice(index, piece) for index, piece in pieces]
        return self._head | {"choices": choices, "usage": self._usage() if with_usage else None}

    def _usage(self) -> dict[str, Any]:
        firsts = self._drafts[:: self._order.rules.generation.samples]
        read = sum(draft.prompt_length for draft in firsts)
        counts = {"prompt_tokens": read, "completion_tokens": self._new_tokens, "total_tokens": read + self._new_tokens}
        return counts | {"prompt_tokens_details": {"cached_tokens": sum(draft.reused for draft in firsts)}}

    def _choice(self, index: int, piece: Piece) -> dict[str, Any]:
        order, draft = self._order, self._drafts[index]
        text, offsets, scores = "", list[int](), list[TokenScore]()
        if index not in self._prompt_characters:
            is_needed = order.echo or draft.generation.logprobs
            added = order.start_lengths[index // draft.generation.samples]  # a start token has no text
            prompt = self._spelt(tuple(draft.tokens[added : draft.prompt_length]) if is_needed else ())
            self._prompt_characters[index] = len(prompt[0])
            if order.echo:
                text, offsets = prompt[0], [0] * added + prompt[1]
                scores = [TokenScore(draft.tokens[0], 0, (), ()), *draft.prompt_scores]
        offsets += (self._prompt_characters[index] + offset for offset in piece.offsets)
        self._new_tokens += len(piece.scores)
        return {
            "index": index,
            "text": text + piece.text,
            "token_ids": [score.token for score in piece.scores],
            "logprobs": self._logprobs([*scores, *piece.scores], offsets) if draft.generation.logprobs else None,
            "finish_reason": piece.finish_reason,
        }

    def _logprobs(self, scores: list[TokenScore], offsets: list[int]) -> dict[str, Any]:
        """The first token of a prompt follows nothing, so it has none."""
        name, count = self._spelling.name, self._order.alternatives

        def top(score: TokenScore) -> dict[str, float]:
            listed = zip(map(name, score.likeliest[:count]), score.their_logprobs, strict=False)
            return dict(listed) | {name(score.token): score.logprob}

        return {
            "tokens": [name(score.token) for score in scores],
            "token_logprobs": [score.logprob if score.likeliest else None for score in scores],
            "top_logprobs": [top(score) if score.likeliest else None for score in scores],
            "text_offset": offsets,
        }

"""One completion: its state while it is made, and the result."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from launcher.checks.prompts import PromptRules
from launcher.engine.text import TextStream
from launcher.errors import LaunchError

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Completion:
    prompt_tokens: list[int]
    tokens: list[int]  # without the end-of-text token
    text: str | None  # None without a tokenizer
    finish_reason: FinishReason
    logprobs: list[float] | None = None  # of `tokens`, before temperature, filters and penalty
    prompt_logprobs: list[float] | None = None  # of prompt tokens 1 to n - 1


@dataclass(frozen=True)
class Score:
    """Of a continuation, given its context."""

    logprob: float  # the sum over its tokens
    greedy: bool  # whether each was the likeliest


class TokenScore(NamedTuple):
    token: int
    logprob: float
    likeliest: Sequence[int]  # in order; empty unless log-probabilities were asked for
    their_logprobs: Sequence[float]


class Piece(NamedTuple):
    """A completion's next part that has become final."""

    text: str
    scores: list[TokenScore]  # with the end-of-text token's, though it has no text
    offsets: list[int]  # of each token in the completion's text
    finish_reason: FinishReason | None


class Draft:
    """A completion in the making."""

    def __init__(
        self, prompt: list[int], sample: int, rules: PromptRules, chance: int, scored_from: int, alternatives: int
    ) -> None:
        """`chance` is a fresh random number, which stands in for a seed that was not given."""
        generation, vocabulary = rules.generation, rules.vocabulary
        self.generation = generation
        self.tokens = list(prompt)  # the prompt, then what has been generated
        self.prompt_length = len(prompt)
        self.longest = rules.longest(len(prompt))
        self.cached = 0  # how many of the tokens the model has read
        self.reused = 0  # how many of those were in the cache already
        self.scored_from = scored_from if generation.logprobs else len(prompt)  # the first token that gets a score
        self.alternatives = alternatives  # how many of the likeliest tokens each score lists
        self.prompt_scores: list[TokenScore] = []
        self.scores: list[TokenScore] = []
        self.finish_reason: FinishReason | None = None
        self._stream = TextStream(vocabulary.tokenizer, generation.stop) if vocabulary.tokenizer else None
        self._end_score: list[TokenScore] = []
        self._released_tokens = 0
        self._end_tokens = () if generation.ignore_eos else vocabulary.end_tokens
        # A seeded draw depends on the prompt and not on its place, so no batch, order or resume changes it.
        seed = chance if generation.seed is None else generation.seed
        self.key = np.frombuffer(hashlib.sha256(f"{seed} {sample} {prompt}".encode()).digest(), "<u4", 2)

    @property
    def unscored_prefix(self) -> list[int]:
        """The tokens whose outputs nobody needs, so that a cache can stand in for reading them."""
        return self.tokens[: self.scored_from - 1]

    def record(self, position: int, score: TokenScore) -> None:
        if not math.isfinite(score.logprob):
            raise LaunchError(
                "the model's logits are not finite, so the run has stopped. The checkpoint probably holds NaN or "
                "infinity, as a training run that diverged leaves: try an earlier step."
            )
        if len(score.likeliest) > (kept := max(1, self.alternatives)):
            score = TokenScore(score.token, score.logprob, score.likeliest[:kept], score.their_logprobs[:kept])
        if position < self.prompt_length:
            self.prompt_scores.append(score)
        elif score.token in self._end_tokens:
            self._end_score.append(score)
            self.finish("stop")
        else:
            self.tokens.append(score.token)
            self.scores.append(score)
            if self._stream:
                self._stream.add(score.token)
            if self._met_stop_string or len(self.tokens) == self.longest:
                self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        if self._stream:
            self._stream.close()
        self.finish_reason = "stop" if self._met_stop_string else reason

    def release_text(self) -> str:
        """The text that has become final since the last call."""
        return self._stream.release() if self._stream else ""

    def release_piece(self) -> Piece | None:
        """As `release_text`, with its tokens. None if nothing is new."""
        text, start = self.release_text(), self._released_tokens
        self._released_tokens = self._stream.released_tokens if self._stream else len(self.scores)
        scores = self.scores[start : self._released_tokens] + ([] if self._met_stop_string else self._end_score)
        offsets = self._stream.offsets[start:][: len(scores)] if self._stream else [0] * len(scores)
        return Piece(text, scores, offsets, self.finish_reason) if text or scores or self.finish_reason else None

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        kept, scored = slice(self._stream.kept_tokens if self._stream else None), self.generation.logprobs
        return Completion(
            prompt_tokens=self.tokens[: self.prompt_length],
            tokens=self.tokens[self.prompt_length :][kept],
            text=self._stream.text if self._stream else None,
            finish_reason=self.finish_reason,
            logprobs=[score.logprob for score in self.scores[kept]] if scored else None,
            prompt_logprobs=[score.logprob for score in self.prompt_scores] if scored else None,
        )

    @property
    def new_tokens(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def _met_stop_string(self) -> bool:
        return self._stream is not None and self._stream.kept_tokens is not None

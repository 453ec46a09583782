"""What the engine gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Completion:
    prompt_tokens: list[int]
    tokens: list[int]  # without the end-of-text token
    text: str | None  # None without a tokenizer
    finish_reason: FinishReason
    logprobs: list[float] | None = None  # of `tokens`, before any option changes them
    prompt_logprobs: list[float] | None = None  # of prompt tokens 1 to n - 1
    top_logprobs: list[dict[int, float]] | None = None  # for each of `tokens`, the likeliest ids there, in order
    prompt_top_logprobs: list[dict[int, float]] | None = None


@dataclass(frozen=True)
class Score:
    """Of a continuation, given its context."""

    logprob: float  # the sum over its tokens
    greedy: bool  # whether each was the likeliest


class Candidate(NamedTuple):
    """A token that may continue a beam."""

    token: int
    value: float  # its log-probability after the logits processors
    logprob: float


class TokenScore(NamedTuple):
    token: int
    logprob: float
    likeliest: Sequence[int]  # in order; empty unless log-probabilities were asked for
    their_logprobs: Sequence[float]
    candidates: Sequence[Candidate] = ()  # for a beam, best first

    def alternatives(self) -> dict[int, float]:
        """The log-probability of each of the likeliest tokens, by its id."""
        return dict(zip(self.likeliest, self.their_logprobs, strict=True))


class CompletionDelta(NamedTuple):
    """A completion's next part that has become final."""

    text: str
    scores: list[TokenScore]  # with the end-of-text token's, though it has no text
    offsets: list[int]  # of each token in the completion's text
    finish_reason: FinishReason | None

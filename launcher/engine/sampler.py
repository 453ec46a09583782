"""Picks or scores each row's next token, on the device. Every option is data, and none compiles the model again."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import register_dataclass

from launcher.engine import draws
from launcher.engine.scheduled_batch import PICK, BatchEntry, RowOptions
from launcher.mesh.axes import VOCAB_LINE
from launcher.sampling_params import MOST_ALTERNATIVES
from launcher.util.sizes import round_up

T = TypeVar("T")


class SamplerStages(NamedTuple):
    """The sampler's optional work, as flags: those that one row needs, or that any row of a batch does."""

    penalty: Any
    draw: Any
    filters: Any
    entmax: Any
    logprob: Any
    alternatives: Any

    @classmethod
    def of(cls, options: RowOptions, picks: Any) -> "SamplerStages":
        """The stages of one row, on the host or on the device. `picks` is false for a row that only scores."""
        draw = picks & (options.temperature > 0)
        return cls(
            penalty=picks & (options.penalty != 1),
            draw=draw,
            filters=draw & ((options.top_k > 0) | (options.top_p < 1)),
            entmax=draw & (options.entmax > 0),
            logprob=options.logprobs > 0,
            alternatives=options.logprobs > 1,
        )

    @classmethod
    def needed_by(cls, entries: Iterable[BatchEntry]) -> "SamplerStages":
        each = [cls.of(entry.options, entry.next_tokens[-1] == PICK) for entry in entries]
        return cls._make(map(any, zip(*each, strict=True)))


@register_dataclass
@dataclass(frozen=True)
class SamplingMetadata:
    """What the sampler needs for each row of logits. Each array has a leading axis of rows."""

    known: Array  # the token to score, or PICK
    positions: Array  # of the token that the logits follow
    key: Array  # uint32 [2]
    options: Array  # float32, in the order of RowOptions
    history: Array | None  # [context]: the row's tokens so far, then ids past the vocabulary

    def after(self, tokens: Array) -> "SamplingMetadata":
        """The metadata of the next decode step, once each row has its token."""
        positions = self.positions + 1
        history = self.history
        if history is not None:
            history = history.at[jnp.arange(len(tokens)), positions].set(tokens, mode="drop")
        return replace(self, positions=positions, history=history)


class SamplerOutput(NamedTuple):
    token: Array
    logprob: Array  # 0 unless asked for, and NaN for broken logits
    likeliest: Array  # [MOST_ALTERNATIVES]: the likeliest ids in order, as many as were asked for
    their_logprobs: Array


@dataclass(frozen=True)
class Sampler:
    """Ids from `real_size` on are never picked. Up to `vocab_size` they count in the softmax, as in the originals."""

    vocab_size: int
    real_size: int
    # The stages to compile, which every row then runs. With None all are compiled, and each row branches to its own.
    stages: SamplerStages | None

    @partial(jax.jit, static_argnums=0)  # traced once for all the programs that have it
    def sample(self, logits: Array, row: SamplingMetadata) -> SamplerOutput:
        options = RowOptions(*row.options)
        needs = SamplerStages.of(options, row.known == PICK)
        lines = self._choose(
            "penalty", needs, lambda: self._lines(_penalized(logits, row, options)), lambda: self._lines(logits)
        )
        picked = self._choose("draw", needs, lambda: self._draw(lines, row, options, needs), lambda: _argmax(lines))
        token = jnp.where(row.known == PICK, picked, row.known)
        listed = min(MOST_ALTERNATIVES, self.real_size)
        unscored = jnp.float32(0), jnp.zeros(listed, jnp.int32), jnp.zeros(listed, jnp.float32)
        logprob, *alternatives = self._choose(
            "logprob", needs, lambda: self._score(logits, token, needs), lambda: unscored
        )
        return SamplerOutput(token, jnp.where(jnp.isfinite(logits.sum()), logprob, jnp.nan), *alternatives)

    def _choose(self, stage: str, needs: SamplerStages, with_it: Callable[[], T], without: Callable[[], T]) -> T:
        """The result with a stage or without it, as the row needs."""
        is_needed = getattr(needs, stage)
        result: T
        if self.stages is None:
            result = jax.lax.cond(is_needed, with_it, without)
        elif getattr(self.stages, stage):
            result = jax.tree.map(partial(jnp.where, is_needed), with_it(), without())
        else:
            result = without()
        return result

    def _lines(self, logits: Array) -> Array:
        """The real tokens' logits as [lines, VOCAB_LINE], which is the same on every mesh."""
        kept = logits[: round_up(self.real_size, VOCAB_LINE)]
        return jnp.where(jnp.arange(len(kept)) < self.real_size, kept, -jnp.inf).reshape(-1, VOCAB_LINE)

    def _draw(self, lines: Array, row: SamplingMetadata, options: RowOptions, needs: SamplerStages) -> Array:
        key = row.key.at[0].add(row.positions.astype(jnp.uint32))  # so a draft token meets the token's own noise
        peak = lines.max(1).max()

        def tempered() -> Array:
            return (lines - peak) / jnp.maximum(options.temperature, 1e-20)

        weights = self._choose("entmax", needs, lambda: draws.entmax_weights(tempered()), lambda: jnp.exp(tempered()))

        def filtered() -> Array:
            worth = jnp.where(options.top_p_first > 0, jnp.exp(lines - peak), weights)
            filters = self._filters(weights, worth, options)
            method = draws.draw_by_rejection if self.stages is None else draws.draw_in_fixed_rounds
            return method(weights, key, filters)

        return self._choose("filters", needs, filtered, lambda: draws.draw(weights, key))

    def _filters(self, weights: Array, worth: Array, options: RowOptions) -> draws.Filters:
        most_tokens = jnp.where(options.top_k > 0, options.top_k, jnp.inf)
        if self.stages is None:
            has_both = (options.top_k > 0) & (options.top_p < 1)
            lightest = jax.lax.cond(
                has_both, lambda: draws.kth_heaviest(weights, most_tokens, 1), lambda: jnp.float32(0)
            )
        else:
            lightest = draws.kth_heaviest(weights, most_tokens, 5)
        total = jnp.where(weights >= lightest, worth, 0).sum()  # top-p is a part of what top-k keeps
        return draws.Filters(worth, most_tokens, jnp.where(options.top_p < 1, options.top_p * total, jnp.inf))

    def _score(self, logits: Array, token: Array, needs: SamplerStages) -> tuple[Array, Array, Array]:
        """The token's log-probability, the likeliest tokens, and theirs."""
        listed = min(MOST_ALTERNATIVES, self.real_size)
        peak = logits[: self.vocab_size].max()
        log_total = jnp.log(jnp.exp(logits[: self.vocab_size] - peak).sum())
        likeliest = self._choose(
            "alternatives",
            needs,
            lambda: jax.lax.top_k(self._lines(logits).ravel(), listed)[1],
            lambda: jnp.full(listed, _argmax(self._lines(logits))),
        )
        logprobs = logits[jnp.append(likeliest, token)] - peak - log_total
        return logprobs[-1], likeliest, logprobs[:-1]


def _argmax(lines: Array) -> Array:
    """The id of the largest logit. XLA finds a maximum far faster than its place."""
    line = jnp.argmax(lines.max(1))
    return line * VOCAB_LINE + jnp.argmax(lines[line])


def _penalized(logits: Array, row: SamplingMetadata, options: RowOptions) -> Array:
    seen = logits.at[row.history].get(mode="clip")
    penalized = jnp.where(seen > 0, seen / options.penalty, seen * options.penalty)
    return logits.at[row.history].set(penalized, mode="drop")

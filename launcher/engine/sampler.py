"""Picks or scores each row's next token, on the device. Every option is data, and none compiles the model again."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from launcher.engine import draws, logits_processors
from launcher.engine.sampling_metadata import SamplingMetadata
from launcher.engine.scheduled_batch import PICK, BatchEntry, RowOptions
from launcher.engine.truncation import SHORTLIST, Truncation
from launcher.mesh.axes import VOCAB_LINE
from launcher.sampling_params import MOST_ALTERNATIVES, MOST_BEAMS
from launcher.tokenizer.token_rules import MOST_END_TOKENS
from launcher.util.sizes import round_up

T = TypeVar("T")

_MOST_CANDIDATES = MOST_BEAMS + MOST_END_TOKENS


class SamplerStages(NamedTuple):
    """The sampler's optional work, as flags: those that one row needs, or that any row of a batch does."""

    processors: Any
    draw: Any
    filters: Any  # top-k and top-p alone
    truncation: Any  # min-p or typical-p, with those
    entmax: Any
    logprob: Any
    alternatives: Any
    beams: Any

    @classmethod
    def of(cls, options: RowOptions, picks: Any) -> "SamplerStages":
        """The stages of one row, on the host or on the device. `picks` is false for a row that only scores."""
        draw = picks & (options.temperature > 0)
        has_only_filters = (options.min_p == 0) & (options.typical_p == 1)
        return cls(
            processors=picks & options.changes_logits,
            draw=draw,
            filters=draw & has_only_filters & ((options.top_k > 0) | (options.top_p < 1)),
            truncation=draw & ((options.min_p > 0) | (options.typical_p < 1)),
            entmax=draw & (options.entmax > 0),
            logprob=options.logprobs > 0,
            alternatives=options.logprobs > 1,
            beams=picks & (options.candidates > 0),
        )

    @classmethod
    def needed_by(cls, entries: Iterable[BatchEntry]) -> "SamplerStages":
        each = [cls.of(entry.options, entry.next_tokens[-1] == PICK) for entry in entries]
        return cls._make(map(any, zip(*each, strict=True)))


class Candidates(NamedTuple):
    """A beam's best continuations, each array [_MOST_CANDIDATES]."""

    tokens: Array
    values: Array  # log-probabilities after the logits processors
    logprobs: Array


class SamplerOutput(NamedTuple):
    token: Array
    logprob: Array  # 0 unless asked for; NaN for broken logits, and -inf if every token is ruled out
    likeliest: Array  # [MOST_ALTERNATIVES]: the likeliest ids in order, as many as were asked for
    their_logprobs: Array
    candidates: Candidates | None  # None from the basic sampler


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
        lines, candidates = self._scores(logits, row, options, needs)
        picked = self._choose("draw", needs, lambda: self._draw(lines, row, options, needs), lambda: _argmax(lines))
        token = jnp.where(row.known == PICK, picked, row.known)
        listed = min(MOST_ALTERNATIVES, self.real_size)
        unscored = jnp.float32(0), jnp.zeros(listed, jnp.int32), jnp.zeros(listed, jnp.float32)
        logprob, likeliest, their_logprobs = self._choose(
            "logprob", needs, lambda: self._score(logits, token, needs), lambda: unscored
        )
        if row.rules is not None:
            is_stuck = (row.known == PICK) & (lines.ravel()[picked] == -jnp.inf)
            logprob = jnp.where(is_stuck, -jnp.inf, logprob)
        logprob = jnp.where(jnp.isfinite(logits.sum()), logprob, jnp.nan)
        return SamplerOutput(token, logprob, likeliest, their_logprobs, candidates)

    def _choose(self, stage: str, needs: SamplerStages, with_it: Callable[[], T], without: Callable[[], T]) -> T:
        """The result with a stage or without it, as the row needs."""
        is_needed = getattr(needs, stage)
        is_compiled = self.stages is None or getattr(self.stages, stage)
        if is_needed is False or not is_compiled:
            return without()
        return self._branch(is_needed, with_it, without)

    def _branch(self, flag: Array, with_it: Callable[[], T], without: Callable[[], T]) -> T:
        result: T = jax.lax.cond(flag, with_it, without) if self.stages is None else _select(flag, with_it, without)
        return result

    def _scores(
        self, logits: Array, row: SamplingMetadata, options: RowOptions, needs: SamplerStages
    ) -> tuple[Array, Candidates | None]:
        """The lines to pick from, and a beam's candidates."""
        if row.rules is None:
            return self._processed(lambda: logits, row, options, needs), None
        # In a beam search, transformers gives the processors log-probabilities.
        shift = self._choose("beams", needs, lambda: jnp.add(*self._log_normalizer(logits)), lambda: jnp.float32(0))
        lines = self._processed(lambda: logits - shift, row, options, needs)

        def candidates() -> Candidates:
            values, tokens = _largest(lines, _MOST_CANDIDATES)
            return Candidates(tokens, values, logits[tokens] - shift)

        zeros = jnp.zeros(_MOST_CANDIDATES, jnp.float32)
        return lines, self._choose(
            "beams", needs, candidates, lambda: Candidates(zeros.astype(jnp.int32), zeros, zeros)
        )

    def _processed(
        self, logits: Callable[[], Array], row: SamplingMetadata, options: RowOptions, needs: SamplerStages
    ) -> Array:
        """The lines after the logits processors. The logits are made inside the branch, which saves copying them."""

        def processed() -> Array:
            lines = self._lines(logits_processors.processed(logits(), row, options))
            return lines if row.forbidden is None else logits_processors.without_forbidden(lines, row.forbidden)

        return self._choose("processors", needs, processed, lambda: self._lines(logits()))

    def _lines(self, logits: Array) -> Array:
        """The real tokens' logits as [lines, VOCAB_LINE], which is the same on every mesh."""
        kept = logits[: round_up(self.real_size, VOCAB_LINE)]
        return jnp.where(jnp.arange(len(kept)) < self.real_size, kept, -jnp.inf).reshape(-1, VOCAB_LINE)

    def _draw(self, lines: Array, row: SamplingMetadata, options: RowOptions, needs: SamplerStages) -> Array:
        key = row.key.at[0].add(row.positions.astype(jnp.uint32))  # so a draft token meets the token's own noise

        def with_filters_alone() -> Array:
            weights, worth = self._weights(lines, options, needs)

            def filtered() -> Array:
                method = draws.draw_by_rejection if self.stages is None else draws.draw_in_fixed_rounds
                return method(weights, key, self._filters(weights, worth(), options))

            return self._choose("filters", needs, filtered, lambda: draws.draw(weights, key))

        if row.rules is None:
            return with_filters_alone()
        return self._choose(
            "truncation", needs, lambda: draws.draw(self._truncated(lines, options, needs), key), with_filters_alone
        )

    def _weights(self, scores: Array, options: RowOptions, needs: SamplerStages) -> tuple[Array, Callable[[], Array]]:
        """Each token's weight, the largest being 1, and a function that gives what top-p sums."""
        peak = scores.max(-1).max()

        def tempered() -> Array:
            return (scores - peak) / jnp.maximum(options.temperature, 1e-20)

        weights = self._choose("entmax", needs, lambda: draws.entmax_weights(tempered()), lambda: jnp.exp(tempered()))
        return weights, lambda: jnp.where(options.top_p_first > 0, jnp.exp(scores - peak), weights)

    def _truncated(self, lines: Array, options: RowOptions, needs: SamplerStages) -> Array:
        """The weights of the tokens that every filter keeps, and 0 for the others."""

        def among_all() -> Array:
            weights, worth = self._weights(lines, options, needs)
            truncation = Truncation(options, self._branch, 1 if self.stages is None else 5)
            return truncation.typical(truncation.likely(weights, worth()))

        if self.stages is not None:
            return among_all()
        # The kept tokens are mostly few. Then a shortlist holds them all, and spares some hundred passes over the row.
        scores, tokens = _largest(lines, SHORTLIST)
        softmax = needs._replace(entmax=False)
        weights, worth = self._weights(scores, options, softmax)
        has_short_top_k = (options.top_k > 0) & (options.top_k <= SHORTLIST)
        needs_total = (options.top_p < 1) & ~has_short_top_k

        def worth_of_the_rest() -> Array:
            _, worth_of_all = self._weights(lines, options, softmax)
            return worth_of_all().sum() - worth().sum()

        worth_elsewhere = self._branch(needs_total, worth_of_the_rest, lambda: jnp.float32(0))
        truncation = Truncation(options, _select, 1)
        likely = truncation.likely(weights, worth(), worth_elsewhere)
        is_total_wrong = needs_total & (options.top_k > 0)  # it should be that of a long top-k
        holds_all = (has_short_top_k | (likely[-1] == 0)) & ~is_total_wrong & ~needs.entmax

        def among_the_shortlist() -> Array:
            return jnp.zeros(lines.size, lines.dtype).at[tokens].set(truncation.typical(likely)).reshape(lines.shape)

        return self._branch(holds_all, among_the_shortlist, among_all)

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
        peak, log_total = self._log_normalizer(logits)
        likeliest = self._choose(
            "alternatives",
            needs,
            lambda: _largest(self._lines(logits), listed)[1],
            lambda: jnp.full(listed, _argmax(self._lines(logits))),
        )
        logprobs = logits[jnp.append(likeliest, token)] - peak - log_total
        return logprobs[-1], likeliest, logprobs[:-1]

    def _log_normalizer(self, logits: Array) -> tuple[Array, Array]:
        """The two terms by which a logit exceeds its log-probability."""
        peak = logits[: self.vocab_size].max()
        return peak, jnp.log(jnp.exp(logits[: self.vocab_size] - peak).sum())


def _select(flag: Array, with_it: Callable[[], T], without: Callable[[], T]) -> T:
    """One of two results, both of which are computed."""
    result: T = jax.tree.map(partial(jnp.where, flag), with_it(), without())
    return result


def _argmax(lines: Array) -> Array:
    """The id of the largest logit. XLA finds a maximum far faster than its place."""
    line = jnp.argmax(lines.max(1))
    return line * VOCAB_LINE + jnp.argmax(lines[line])


def _largest(lines: Array, count: int) -> tuple[Array, Array]:
    """The largest logits in order, and their ids. They lie in as many lines, which spares a search of the others."""
    best_lines = jax.lax.top_k(lines.max(1), min(count, len(lines)))[1]
    values, places = jax.lax.top_k(lines[best_lines].ravel(), count)
    return values, best_lines[places // VOCAB_LINE] * VOCAB_LINE + places % VOCAB_LINE

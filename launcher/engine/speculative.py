"""Guesses a draft's next tokens, so that one reading of the weights can confirm several.

A guess is kept only if the model itself picks that token, with the same random numbers. So guessing changes no result.
"""

import contextlib
import threading
from array import array
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median

import jax

from launcher.engine.executor import Executor
from launcher.engine.model_runner import ModelRunner, ScheduledChunk
from launcher.loader.placement import Placement
from launcher.loader.quantization import quantize_embedding, quantize_linear
from launcher.model.weights import Linear, Weights
from launcher.storage import INT8

_MOST_SKETCHED = 5  # past this, more guesses go wrong than the step that they save is worth
_WORTH_A_DRAFT_MODEL = 48  # tokens still to come: making the sketch takes about as long as that many save
_MATCHES = (16, 8, 4, 2)  # tokens. The shortest is a worse bet than the sketch.
_MOST_RUNS = 4  # more leave too few rows to spare
_TIMED_STEPS, _STEPS_BETWEEN_TIMINGS = 3, 64
_MOST_CREDIT, _MOST_DEBT, _SHORTEST_REST, _LONGEST_REST = 8, 3, 16, 1024  # in plain steps


@dataclass
class Payoff:
    """Rests a way of guessing that has lost time, for longer each time that it does so."""

    credit: float = 0
    rest: int = _SHORTEST_REST
    resumes_at: int = 0

    def record(self, steps_saved: float, now: int) -> None:
        self.credit = min(self.credit + steps_saved, _MOST_CREDIT)
        if self.credit == _MOST_CREDIT:
            self.rest = _SHORTEST_REST
        elif self.credit < -_MOST_DEBT:
            self.credit, self.resumes_at, self.rest = 0, now + self.rest, min(2 * self.rest, _LONGEST_REST)


class Proposer:
    """Takes guesses from a repeat earlier in the text, or else from the sketch: an int8 copy of the model."""

    def __init__(self, executor: Executor, has_room_for_sketch: bool) -> None:
        self._executor, self._may_sketch = executor, has_room_for_sketch
        self._draft_model: Weights | None = None
        self._lock = threading.Lock()
        self._steps, self._repeats, self._sketches = 0, Payoff(), Payoff()
        self._plain_seconds: dict[int, deque[float]] = defaultdict(partial(deque, maxlen=_TIMED_STEPS))  # by runs
        self.proposed = self.accepted = 0

    @contextlib.contextmanager
    def proposing(self, chunks: list[ScheduledChunk], runner: ModelRunner) -> Iterator[list[ScheduledChunk]]:
        """The runs with their guesses. The caller runs and records them inside, so that this can time it."""
        executor = self._executor
        most = executor.kernels.spare_rows // len(chunks) - 1
        # Guessing depends on timings, in which several processes would differ.
        if (
            len(chunks) > _MOST_RUNS
            or most < 1
            or executor.several_hosts
            or any(chunk.sequence.params.no_speculation for chunk in chunks)
        ):
            yield chunks
            return
        self._steps += 1
        plain, payoff = self._plain_seconds[len(chunks)], None
        draft_model = self._ready_draft_model(chunks) if self._steps >= self._sketches.resumes_at else None
        started = executor.clock()
        if len(plain) == _TIMED_STEPS and self._steps % _STEPS_BETWEEN_TIMINGS:
            chunks, payoff = self._propose(chunks, most, runner, draft_model)
        yield chunks
        seconds, made = executor.clock() - started, [chunk.sequence.cached - chunk.start for chunk in chunks]
        if payoff is None:
            plain.append(seconds / max(made))
        else:
            payoff.record(fmean(made) - seconds / median(plain), self._steps)
            self.proposed += sum(len(chunk.draft_tokens) for chunk in chunks)
            self.accepted += sum(made) - len(chunks)

    def _propose(
        self, chunks: list[ScheduledChunk], most: int, runner: ModelRunner, draft_model: Weights | None
    ) -> tuple[list[ScheduledChunk], Payoff | None]:
        matches = _MATCHES[: -1 if draft_model else None] if self._steps >= self._repeats.resumes_at else ()
        proposed = [
            chunk.with_draft_tokens(repeated(chunk.sequence.tokens, matches, min(most, chunk.room))) for chunk in chunks
        ]
        bare = [chunk for chunk in proposed if chunk.room and not chunk.draft_tokens]
        if not (draft_model and bare):
            return proposed, self._repeats if any(chunk.draft_tokens for chunk in proposed) else None
        # The sketch writes to the model's own cache, at places that the model then writes again.
        rolled = runner.decode_steps(bare, min(most // 2, _MOST_SKETCHED, *(chunk.room for chunk in bare)), draft_model)
        sketched = {chunk.sequence: [score.token for score in own] for chunk, own in zip(bare, rolled, strict=True)}
        return [
            chunk.with_draft_tokens(sketched[chunk.sequence]) if chunk.sequence in sketched else chunk
            for chunk in proposed
        ], self._sketches

    def _ready_draft_model(self, chunks: list[ScheduledChunk]) -> Weights | None:
        with self._lock:
            is_wanted = any(chunk.room >= _WORTH_A_DRAFT_MODEL for chunk in chunks)
            if self._draft_model is None and self._may_sketch and is_wanted:
                self._draft_model = _draft_model_of(self._executor)
        return self._draft_model


def repeated(tokens: list[int], matches: tuple[int, ...], most: int) -> list[int]:
    """What followed when the last few tokens last came before: no more guesses than tokens matched."""
    text, size = array("I", tokens).tobytes(), array("I").itemsize
    for length in matches:
        if (found := text.rfind(text[-length * size :], 0, -size)) >= 0 and found % size == 0:
            followers = tokens[found // size + length :]
            return [followers[index % len(followers)] for index in range(min(most, length))]
    return []


def _draft_model_of(executor: Executor) -> Weights:
    weights, kernels, placement = executor.weights, executor.kernels, Placement(executor.mesh)

    def rounded(part: object) -> object:
        if not isinstance(part, Linear):
            return part
        return placement.place(lambda shard: quantize_linear(placement.blocks(part, shard), INT8, kernels))

    head = (weights.head or weights.embedding).linear
    return replace(
        weights,
        layers=jax.tree.map(rounded, weights.layers, is_leaf=lambda part: isinstance(part, Linear)),
        head=placement.place(lambda shard: quantize_embedding(placement.blocks(head, shard), kernels)),
    )

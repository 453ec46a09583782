"""Guesses a draft's next tokens, so that one reading of the weights can confirm several.

A guess is kept only if the model itself picks that token, with the same random numbers. So guessing changes no result.
"""

import contextlib
import threading
from array import array
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean, median

import jax

from launcher.engine.placement import Placement
from launcher.engine.programs import Programs
from launcher.engine.quantising import quantised, quantised_table
from launcher.engine.steps import Run, Stepper
from launcher.model.arrays import Linear, Weights
from launcher.storage import INT8

_MOST_SKETCHED = 5  # past this, more guesses go wrong than the step that they save is worth
_WORTH_A_SKETCH = 48  # tokens still to come: making the sketch takes about as long as that many save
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


class Guesser:
    """Takes guesses from a repeat earlier in the text, or else from the sketch: an int8 copy of the model."""

    def __init__(self, programs: Programs, has_room_for_sketch: bool) -> None:
        self._programs, self._may_sketch = programs, has_room_for_sketch
        self._sketch: Weights | None = None
        self._lock = threading.Lock()
        self._steps, self._repeats, self._sketches = 0, Payoff(), Payoff()
        self._plain_seconds: dict[int, deque[float]] = defaultdict(partial(deque, maxlen=_TIMED_STEPS))  # by runs
        self.guessed = self.confirmed = 0

    @contextlib.contextmanager
    def guessing(self, runs: list[Run], stepper: Stepper) -> Iterator[list[Run]]:
        """The runs with their guesses. The caller runs and records them inside, so that this can time it."""
        programs = self._programs
        most = programs.kernels.spare_rows // len(runs) - 1
        # Guessing depends on timings, in which several processes would differ.
        if (
            len(runs) > _MOST_RUNS
            or most < 1
            or programs.several_hosts
            or any(run.draft.generation.no_speculation for run in runs)
        ):
            yield runs
            return
        self._steps += 1
        plain, payoff = self._plain_seconds[len(runs)], None
        sketch = self._ready_sketch(runs) if self._steps >= self._sketches.resumes_at else None
        started = programs.clock()
        if len(plain) == _TIMED_STEPS and self._steps % _STEPS_BETWEEN_TIMINGS:
            runs, payoff = self._guess(runs, most, stepper, sketch)
        yield runs
        seconds, made = programs.clock() - started, [run.draft.cached - run.start for run in runs]
        if payoff is None:
            plain.append(seconds / max(made))
        else:
            payoff.record(fmean(made) - seconds / median(plain), self._steps)
            self.guessed += sum(len(run.guesses) for run in runs)
            self.confirmed += sum(made) - len(runs)

    def _guess(
        self, runs: list[Run], most: int, stepper: Stepper, sketch: Weights | None
    ) -> tuple[list[Run], Payoff | None]:
        matches = _MATCHES[: -1 if sketch else None] if self._steps >= self._repeats.resumes_at else ()
        guessed = [run.with_guesses(repeated(run.draft.tokens, matches, min(most, run.room))) for run in runs]
        bare = [run for run in guessed if run.room and not run.guesses]
        if not (sketch and bare):
            return guessed, self._repeats if any(run.guesses for run in guessed) else None
        # The sketch writes to the model's own cache, at places that the model then writes again.
        rolled = stepper.roll(bare, min(most // 2, _MOST_SKETCHED, *(run.room for run in bare)), sketch)
        sketched = {run.draft: [score.token for score in own] for run, own in zip(bare, rolled, strict=True)}
        return [
            run.with_guesses(sketched[run.draft]) if run.draft in sketched else run for run in guessed
        ], self._sketches

    def _ready_sketch(self, runs: list[Run]) -> Weights | None:
        with self._lock:
            is_wanted = any(run.room >= _WORTH_A_SKETCH for run in runs)
            if self._sketch is None and self._may_sketch and is_wanted:
                self._sketch = _sketch_of(self._programs)
        return self._sketch


def repeated(tokens: list[int], matches: Sequence[int], most: int) -> list[int]:
    """What followed when the last few tokens last came before: no more guesses than tokens matched."""
    text, size = array("I", tokens).tobytes(), array("I").itemsize
    for length in matches:
        if (found := text.rfind(text[-length * size :], 0, -size)) >= 0 and found % size == 0:
            followers = tokens[found // size + length :]
            return [followers[index % len(followers)] for index in range(min(most, length))]
    return []


def _sketch_of(programs: Programs) -> Weights:
    weights, kernels, placement = programs.weights, programs.kernels, Placement(programs.mesh)

    def rounded(part: object) -> object:
        if not isinstance(part, Linear):
            return part
        return placement.place(lambda shard: quantised(placement.blocks(part, shard), INT8, kernels))

    head = (weights.head or weights.embedding).linear
    return replace(
        weights,
        layers=jax.tree.map(rounded, weights.layers, is_leaf=lambda part: isinstance(part, Linear)),
        head=placement.place(lambda shard: quantised_table(placement.blocks(head, shard), kernels)),
    )

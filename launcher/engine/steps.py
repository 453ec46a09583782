"""Runs the model once over a list of runs: lays them out as arrays, and reads the results back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np

from launcher.engine.completion import Draft, TokenScore
from launcher.engine.programs import Programs
from launcher.engine.sampling import Choice, RowSettings, Stages
from launcher.engine.slots import Slot
from launcher.mesh.axes import DATA
from launcher.mesh.shapes import WorkShape
from launcher.model.arrays import Batch, Weights


@dataclass(frozen=True)
class Run:
    """Positions `start` to `stop` of a draft's tokens, which `guesses` continue."""

    draft: Draft
    slot: Slot
    start: int
    stop: int
    guesses: Sequence[int] = ()

    @property
    def wanted(self) -> range:
        """The positions whose next token is to be scored or picked."""
        return range(max(self.start, self.draft.scored_from - 1), self.stop)

    def tokens(self, start: int, stop: int) -> list[int]:
        known = self.draft.tokens
        return [*known[start:stop], *self.guesses[max(0, start - len(known)) : max(0, stop - len(known))]]

    def with_guesses(self, guesses: list[int]) -> "Run":
        return replace(self, stop=self.stop + len(guesses), guesses=guesses)

    @property
    def room(self) -> int:
        """How many more positions the draft can ever need read."""
        return self.draft.longest - 1 - self.stop


def _scores(choices: Choice, place: Any) -> list[TokenScore]:
    return list(map(TokenScore, *(repeat(()) if part is None else part[place].tolist() for part in choices)))


class Stepper:
    """Owns a cache."""

    def __init__(self, programs: Programs, shape: WorkShape) -> None:
        self._programs, self._shape, self._replicas = programs, shape, programs.mesh.shape[DATA]
        self._cache = programs.empty_cache(shape)

    def copy_slot(self, source: Slot, target: Slot) -> None:
        indices = np.zeros((self._replicas, 2), np.int32)
        indices[target.replica] = source.index, target.index
        self._cache = self._programs.copy_slot(self._shape, self._cache, indices.ravel())

    def run(self, runs: Sequence[Run]) -> list[list[TokenScore]]:
        """For each run, what follows each of its wanted positions."""
        programs, shape = self._programs, self._shape
        batch = self._batch(runs, shape.prefill_rows)
        self._cache, every_row, first_rows = programs.step(shape, self._cache, batch)
        if not batch.wanted_count.any():
            return [[] for _ in runs]
        hidden = (
            every_row
            if any(run.start < run.draft.prompt_length > run.draft.scored_from for run in runs)
            else first_rows
        )
        rows, stages = self._wanted_rows(runs, len(hidden)), Stages.needed_by(run.draft for run in runs if run.wanted)
        choices = programs.choose(stages, hidden, self._settings(runs, rows, stages, len(hidden)), batch.wanted_count)
        return [_scores(choices, own) for own in rows]

    def roll(self, runs: Sequence[Run], steps: int, weights: Weights) -> list[list[TokenScore]]:
        """For runs of one token, the next `steps` that these weights would pick."""
        batch = self._batch(runs, self._programs.decode_rows(self._shape))
        rows, stages = self._wanted_rows(runs, len(batch.tokens)), Stages.needed_by(run.draft for run in runs)
        settings, counts = self._settings(runs, rows, stages, len(batch.tokens)), np.full(self._replicas, steps, "i")
        self._cache, choices = self._programs.roll(weights, self._shape, stages, self._cache, batch, settings, counts)
        return [_scores(choices, (own.start, slice(steps))) for own in rows]

    def _wanted_rows(self, runs: Sequence[Run], count: int) -> list[slice]:
        """Where each run's wanted positions lie among `count` rows, of which each replica has an equal part."""
        next_row, rows = list(range(0, count, count // self._replicas)), []
        for run in runs:
            first = next_row[run.slot.replica]
            next_row[run.slot.replica] += len(run.wanted)
            rows.append(slice(first, next_row[run.slot.replica]))
        return rows

    def _batch(self, runs: Sequence[Run], rows: int) -> Batch:
        copies, slots = self._replicas, self._shape.slots
        tokens, positions, owners, wanted = np.zeros((4, copies, rows), np.int32)
        owners[:] = slots
        run_starts = np.zeros((copies, slots + 1), np.int32)
        run_count, wanted_count = np.zeros((2, copies), np.int32)
        for run in runs:
            replica, count = run.slot.replica, len(run.wanted)
            row = run_starts[replica, -1]
            end = row + run.stop - run.start
            tokens[replica, row:end] = run.tokens(run.start, run.stop)
            positions[replica, row:end] = range(run.start, run.stop)
            owners[replica, row:end] = run.slot.index
            run_count[replica] += 1
            run_starts[replica, run_count[replica] :] = end
            wanted[replica, wanted_count[replica] :][:count] = range(end - count, end)
            wanted_count[replica] += count
        arrays: tuple[Any, ...] = (tokens, positions, owners, run_starts, run_count, wanted, wanted_count)
        return Batch(*(array.ravel() for array in arrays))

    def _settings(self, runs: Sequence[Run], rows: list[slice], stages: Stages, count: int) -> RowSettings:
        spec, placed = self._programs.spec, list(zip(runs, rows, strict=True))

        def setting(name: str) -> np.ndarray:
            values = np.ones(count, np.float32)
            for run, own in placed:
                values[own] = min(getattr(run.draft.generation, name), 1e30)
            return values

        made: dict[str, Any] = {"known": np.full(count, -1, np.int32)}
        for run, own in placed:
            known = run.draft.tokens[run.wanted.start + 1 : run.stop + 1]
            made["known"][own][: len(known)] = known
        if stages.penalty:
            made["penalty"] = setting("repetition_penalty")
            made["history"] = np.full((count, spec.context), np.iinfo(np.int32).max, np.int32)
            for run, own in placed:
                for history, position in zip(made["history"][own], run.wanted, strict=True):
                    history[: position + 1] = run.tokens(0, position + 1)
        if stages.draw:
            made["temperature"], made["key"] = setting("temperature"), np.zeros((count, 2), np.uint32)
            for run, own in placed:  # by position, so that a guess meets the same noise as the token itself
                made["key"][own] = run.draft.key
                made["key"][own, 0] += np.array(run.wanted, np.uint32)
        if stages.filters:
            made["top_k"], made["top_p"] = setting("top_k"), setting("top_p")
        made |= {name: setting(name) for name in ("top_p_first", "entmax") if getattr(stages, name)}
        return RowSettings(**made)

"""Runs the model once over a list of runs: lays them out as arrays, and reads the results back."""

from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any

import numpy as np

from launcher.engine.executor import Executor
from launcher.engine.kv_cache_manager import Slot
from launcher.engine.outputs import TokenScore
from launcher.engine.sampler import SamplerOutput, SamplerStages, SamplingMetadata
from launcher.engine.sequence import Sequence
from launcher.mesh.axes import DATA
from launcher.mesh.shapes import WorkShape
from launcher.model.batch import Batch
from launcher.model.weights import Weights


@dataclass(frozen=True)
class ScheduledChunk:
    """Positions `start` to `stop` of a draft's tokens, which `guesses` continue."""

    sequence: Sequence
    slot: Slot
    start: int
    stop: int
    draft_tokens: list[int] = field(default_factory=list)

    @property
    def logit_positions(self) -> range:
        """The positions whose next token is to be scored or picked."""
        return range(max(self.start, self.sequence.scored_from - 1), self.stop)

    def tokens(self, start: int, stop: int) -> list[int]:
        known = self.sequence.tokens
        return [*known[start:stop], *self.draft_tokens[max(0, start - len(known)) : max(0, stop - len(known))]]

    def with_draft_tokens(self, draft_tokens: list[int]) -> "ScheduledChunk":
        return replace(self, stop=self.stop + len(draft_tokens), draft_tokens=draft_tokens)

    @property
    def room(self) -> int:
        """How many more positions the draft can ever need read."""
        return self.sequence.longest - 1 - self.stop


def _scores(choices: SamplerOutput, place: Any) -> list[TokenScore]:
    return list(map(TokenScore, *(repeat(()) if part is None else part[place].tolist() for part in choices)))


class ModelRunner:
    """Owns a cache."""

    def __init__(self, executor: Executor, shape: WorkShape) -> None:
        self._executor, self._shape, self._replicas = executor, shape, executor.mesh.shape[DATA]
        self._cache = executor.empty_cache(shape)

    def copy_slot(self, source: Slot, target: Slot) -> None:
        indices = np.zeros((self._replicas, 2), np.int32)
        indices[target.replica] = source.index, target.index
        self._cache = self._executor.copy_slot(self._shape, self._cache, indices.ravel())

    def run(self, chunks: list[ScheduledChunk]) -> list[list[TokenScore]]:
        """For each run, what follows each of its wanted positions."""
        executor, shape = self._executor, self._shape
        batch = self._batch(chunks, shape.prefill_rows)
        self._cache, every_row, first_rows = executor.step(shape, self._cache, batch)
        if not batch.num_logits.any():
            return [[] for _ in chunks]
        hidden = (
            every_row
            if any(chunk.start < chunk.sequence.prompt_length > chunk.sequence.scored_from for chunk in chunks)
            else first_rows
        )
        rows, stages = (
            self._wanted_rows(chunks, len(hidden)),
            SamplerStages.needed_by(chunk.sequence for chunk in chunks if chunk.logit_positions),
        )
        choices = executor.sample(stages, hidden, self._settings(chunks, rows, stages, len(hidden)), batch.num_logits)
        return [_scores(choices, own) for own in rows]

    def decode_steps(self, chunks: list[ScheduledChunk], steps: int, weights: Weights) -> list[list[TokenScore]]:
        """For runs of one token, the next `steps` that these weights would pick."""
        batch = self._batch(chunks, self._executor.decode_rows(self._shape))
        rows, stages = (
            self._wanted_rows(chunks, len(batch.tokens)),
            SamplerStages.needed_by(chunk.sequence for chunk in chunks),
        )
        settings, counts = self._settings(chunks, rows, stages, len(batch.tokens)), np.full(self._replicas, steps, "i")
        self._cache, choices = self._executor.decode_steps(
            weights, self._shape, stages, self._cache, batch, settings, counts
        )
        return [_scores(choices, (own.start, slice(steps))) for own in rows]

    def _wanted_rows(self, chunks: list[ScheduledChunk], count: int) -> list[slice]:
        """Where each run's wanted positions lie among `count` rows, of which each replica has an equal part."""
        next_row, rows = list(range(0, count, count // self._replicas)), []
        for chunk in chunks:
            first = next_row[chunk.slot.replica]
            next_row[chunk.slot.replica] += len(chunk.logit_positions)
            rows.append(slice(first, next_row[chunk.slot.replica]))
        return rows

    def _batch(self, chunks: list[ScheduledChunk], rows: int) -> Batch:
        copies, slots = self._replicas, self._shape.slots
        tokens, positions, owners, logit_positions = np.zeros((4, copies, rows), np.int32)
        owners[:] = slots
        query_start_loc = np.zeros((copies, slots + 1), np.int32)
        run_count, num_logits = np.zeros((2, copies), np.int32)
        for chunk in chunks:
            replica, count = chunk.slot.replica, len(chunk.logit_positions)
            row = query_start_loc[replica, -1]
            end = row + chunk.stop - chunk.start
            tokens[replica, row:end] = chunk.tokens(chunk.start, chunk.stop)
            positions[replica, row:end] = range(chunk.start, chunk.stop)
            owners[replica, row:end] = chunk.slot.index
            run_count[replica] += 1
            query_start_loc[replica, run_count[replica] :] = end
            logit_positions[replica, num_logits[replica] :][:count] = range(end - count, end)
            num_logits[replica] += count
        arrays: tuple[Any, ...] = (tokens, positions, owners, query_start_loc, run_count, logit_positions, num_logits)
        return Batch(*(array.ravel() for array in arrays))

    def _settings(
        self, chunks: list[ScheduledChunk], rows: list[slice], stages: SamplerStages, count: int
    ) -> SamplingMetadata:
        spec, placed = self._executor.spec, list(zip(chunks, rows, strict=True))

        def setting(name: str) -> np.ndarray:
            values = np.ones(count, np.float32)
            for chunk, own in placed:
                values[own] = min(getattr(chunk.sequence.params, name), 1e30)
            return values

        made: dict[str, Any] = {"known": np.full(count, -1, np.int32)}
        for chunk, own in placed:
            known = chunk.sequence.tokens[chunk.logit_positions.start + 1 : chunk.stop + 1]
            made["known"][own][: len(known)] = known
        if stages.penalty:
            made["penalty"] = setting("repetition_penalty")
            made["history"] = np.full((count, spec.context), np.iinfo(np.int32).max, np.int32)
            for chunk, own in placed:
                for history, position in zip(made["history"][own], chunk.logit_positions, strict=True):
                    history[: position + 1] = chunk.tokens(0, position + 1)
        if stages.draw:
            made["temperature"], made["key"] = setting("temperature"), np.zeros((count, 2), np.uint32)
            for chunk, own in placed:  # by position, so that a guess meets the same noise as the token itself
                made["key"][own] = chunk.sequence.key
                made["key"][own, 0] += np.array(chunk.logit_positions, np.uint32)
        if stages.filters:
            made["top_k"], made["top_p"] = setting("top_k"), setting("top_p")
        made |= {name: setting(name) for name in ("top_p_first", "entmax") if getattr(stages, name)}
        return SamplingMetadata(**made)

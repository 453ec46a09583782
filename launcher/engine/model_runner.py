"""Pads a `ScheduledBatch` to a compiled size, runs it, and reads the results back. It knows nothing of requests."""

from itertools import repeat
from typing import Any

import numpy as np

from launcher.engine.executor import Executor
from launcher.engine.outputs import Candidate, TokenScore
from launcher.engine.sampler import SamplerOutput, SamplerStages
from launcher.engine.sampling_metadata import SamplingMetadata, sampling_metadata
from launcher.engine.scheduled_batch import PICK, BatchEntry, ScheduledBatch
from launcher.mesh.axes import DATA
from launcher.mesh.shapes import PAGE, StepShape, WorkShape, cache_windows, decode_rows
from launcher.model.batch import Batch, BatchPart, padded_batch
from launcher.model.weights import Weights

_MOST_COPIES_AT_ONCE = 8  # of pages, on the XLA kernels


class ModelRunner:
    """Owns one key-value cache on the devices."""

    def __init__(self, executor: Executor, shape: WorkShape) -> None:
        self._executor = executor
        self._shape = shape
        self._is_dynamic = executor.kernels.is_dynamic
        self._replicas = executor.mesh.shape[DATA]
        self._kinds = len(cache_windows(executor.spec))
        self._most_decode_rows = max(shape.max_seqs, executor.kernels.spare_rows)
        self._cache = executor.empty_cache(shape)

    def execute(self, scheduled: ScheduledBatch, weights: Weights | None = None) -> list[list[TokenScore]]:
        """For each entry, a score for each of its `next_tokens`, or for each step. `weights` are a draft model's."""
        entries = scheduled.entries
        if forked := [entry for entry in entries if entry.copy_from]:
            self._copy_pages(forked)
        if not scheduled.is_prefill and all(len(entry.tokens) == 1 for entry in entries):
            return self._decode(entries, scheduled.steps, weights)
        if self._is_dynamic:
            step, rows = None, self._shape.prefill_rows
        else:
            step = self._prefill_shape(entries) if scheduled.is_prefill else self._decode_shape(entries, 0)
            rows = step.rows
        batch = self._batch(entries, rows, step)
        x = self._executor.forward(self._shape, self._cache, batch)
        if not batch.num_logits.any():
            return [[] for _ in entries]
        logit_rows = self._logit_rows(int(batch.num_logits.max()), rows)
        stages = self._stages(entries)
        metadata, places = self._sampling_metadata(entries, logit_rows, stages)
        output = self._executor.sample(x, batch, metadata, stages)
        return [_scores(output, place, entry) for entry, place in zip(entries, places, strict=True)]

    def _decode(self, entries: list[BatchEntry], steps: int, weights: Weights | None) -> list[list[TokenScore]]:
        executor = self._executor
        rows = self._decode_rows(entries)
        batch = self._batch(entries, rows, None)
        stages = self._stages(entries)
        metadata, places = self._sampling_metadata(entries, rows, stages)
        if self._is_dynamic:
            weights = weights or executor.weights
            output = executor.decode_in_one_program(self._shape, self._cache, batch, metadata, steps, weights)
        else:
            shapes = [self._decode_shape(entries, step) for step in range(steps)]
            output = executor.decode(self._shape, self._cache, batch, metadata, stages, shapes)
        return [
            _scores(output, (place.start, slice(steps)), entry) for entry, place in zip(entries, places, strict=True)
        ]

    def _decode_rows(self, entries: list[BatchEntry]) -> int:
        if self._is_dynamic:
            return self._most_decode_rows
        rows = [0] * self._replicas
        for entry in entries:
            rows[entry.replica] += len(entry.tokens)
        return decode_rows(max(rows), self._most_decode_rows)

    def _logit_rows(self, needed: int, rows: int) -> int:
        if needed > self._most_decode_rows:
            return rows
        if self._is_dynamic:
            return self._most_decode_rows
        return min(rows, decode_rows(needed, self._most_decode_rows))

    def _decode_shape(self, entries: list[BatchEntry], steps_later: int) -> StepShape:
        pages = [0] * self._replicas
        for entry in entries:
            positions = range(entry.start + steps_later, entry.stop + steps_later)
            pages[entry.replica] += sum(position // PAGE + 1 for position in positions)
        return StepShape.for_decode(self._decode_rows(entries), max(pages), self._shape, self._executor.spec.width)

    def _prefill_shape(self, entries: list[BatchEntry]) -> StepShape:
        step = StepShape.for_prefill(entries, self._shape)
        assert step is not None  # the scheduler has seen to that
        return step

    def _stages(self, entries: list[BatchEntry]) -> SamplerStages | None:
        return None if self._is_dynamic else SamplerStages.needed_by(entry for entry in entries if entry.next_tokens)

    def _batch(self, entries: list[BatchEntry], rows: int, step: StepShape | None) -> Batch:
        parts = [
            BatchPart(entry.replica, entry.start, entry.tokens, entry.block_tables, len(entry.next_tokens))
            for entry in entries
        ]
        return padded_batch(parts, self._shape, self._replicas, rows, step)

    def _sampling_metadata(
        self, entries: list[BatchEntry], rows: int, stages: SamplerStages | None
    ) -> tuple[SamplingMetadata, list[slice]]:
        has_history = stages is None or stages.processors
        return sampling_metadata(entries, self._executor.spec, self._replicas, rows, has_history)

    def _copy_pages(self, entries: list[BatchEntry]) -> None:
        """Gives each beam that has left its parent's last page a copy of it, in the entries' order."""
        replicas = [[entry for entry in entries if entry.replica == replica] for replica in range(self._replicas)]
        at_once = 1 if self._is_dynamic else min(self._shape.max_seqs, _MOST_COPIES_AT_ONCE)
        for first in range(0, max(map(len, replicas)), at_once):
            sources = np.zeros((self._replicas, at_once, self._kinds), np.int32)
            targets = np.full_like(sources, self._shape.pages)  # past every pool, so padding is dropped
            for replica, own in enumerate(replicas):
                for index, entry in enumerate(own[first : first + at_once]):
                    sources[replica, index] = entry.copy_from
                    targets[replica, index] = [pages[entry.start // PAGE] for pages in entry.block_tables]
            self._executor.copy_pages(self._shape, self._cache, np.concatenate(sources), np.concatenate(targets))


def _scores(output: SamplerOutput, place: Any, entry: BatchEntry) -> list[TokenScore]:
    tokens, logprobs = output.token[place].tolist(), output.logprob[place].tolist()
    if listed := entry.options.logprobs:
        likeliest = output.likeliest[place][:, :listed].tolist()
        their_logprobs = output.their_logprobs[place][:, :listed].tolist()
        scores = list(map(TokenScore, tokens, logprobs, likeliest, their_logprobs))
    else:
        scores = list(map(TokenScore, tokens, logprobs, repeat(()), repeat(())))
    if entry.options.candidates and PICK in entry.next_tokens:
        assert output.candidates is not None
        columns = [column[place][-1, : entry.options.candidates].tolist() for column in output.candidates]
        scores[-1] = scores[-1]._replace(candidates=list(map(Candidate, *columns)))
    return scores

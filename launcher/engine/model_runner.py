"""Pads a `ScheduledBatch` to a compiled size, runs it, and reads the results back. It knows nothing of requests."""

from itertools import repeat
from typing import Any

import numpy as np

from launcher.engine.executor import Executor
from launcher.engine.outputs import TokenScore
from launcher.engine.sampler import SamplerOutput, SamplerStages, SamplingMetadata
from launcher.engine.scheduled_batch import PICK, BatchEntry, RowOptions, ScheduledBatch
from launcher.mesh.axes import DATA
from launcher.mesh.shapes import PAGE, StepShape, WorkShape, cache_windows, decode_rows
from launcher.model.batch import Batch
from launcher.model.weights import Weights

_PAST_ANY_VOCABULARY = np.iinfo(np.int32).max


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
        chunks: list[list[range]] = [[] for _ in range(self._replicas)]
        for entry in entries:
            chunks[entry.replica].append(range(entry.start, entry.stop))
        step = StepShape.for_prefill(chunks, self._shape)
        assert step is not None  # the scheduler has seen to that
        return step

    def _stages(self, entries: list[BatchEntry]) -> SamplerStages | None:
        return None if self._is_dynamic else SamplerStages.needed_by(entry for entry in entries if entry.next_tokens)

    def _batch(self, entries: list[BatchEntry], rows: int, step: StepShape | None) -> Batch:
        replicas, max_seqs = self._replicas, self._shape.max_seqs
        tokens, positions, logits_indices = np.zeros((3, replicas, rows), np.int32)
        query_start_loc = np.zeros((replicas, max_seqs + 1), np.int32)
        block_tables = np.zeros((replicas, max_seqs, self._kinds, self._shape.pages_per_seq), np.int32)
        num_tokens, num_seqs, num_logits = ([0] * replicas for _ in range(3))
        for entry in entries:
            replica = entry.replica
            row = num_tokens[replica]
            end = row + len(entry.tokens)
            tokens[replica, row:end] = entry.tokens
            positions[replica, row:end] = range(entry.start, entry.stop)
            for kind, pages in enumerate(entry.block_tables):
                block_tables[replica, num_seqs[replica], kind, : len(pages)] = pages
            count = len(entry.next_tokens)
            logits_indices[replica, num_logits[replica] : num_logits[replica] + count] = range(end - count, end)
            num_tokens[replica] = end
            num_seqs[replica] += 1
            num_logits[replica] += count
            query_start_loc[replica, num_seqs[replica] :] = end
        arrays: dict[str, Any] = {
            "tokens": tokens.ravel(),
            "positions": positions.ravel(),
            "query_start_loc": query_start_loc.ravel(),
            "num_seqs": np.array(num_seqs, np.int32),
            "logits_indices": logits_indices.ravel(),
            "num_logits": np.array(num_logits, np.int32),
            "block_tables": block_tables.reshape(replicas * max_seqs, *block_tables.shape[2:]),
        }
        return Batch(**arrays, shape=step)

    def _sampling_metadata(
        self, entries: list[BatchEntry], rows: int, stages: SamplerStages | None
    ) -> tuple[SamplingMetadata, list[slice]]:
        """The metadata for `rows` rows of logits on each replica, and where each entry's rows lie."""
        count = rows * self._replicas
        arrays: dict[str, Any] = {
            "known": np.full(count, PICK, np.int32),
            "positions": np.zeros(count, np.int32),
            "key": np.zeros((count, 2), np.uint32),
            "options": np.zeros((count, len(RowOptions._fields)), np.float32),
            "history": None,
        }
        if stages is None or stages.penalty:
            arrays["history"] = np.full((count, self._executor.spec.context), _PAST_ANY_VOCABULARY, np.int32)
        next_rows = list(range(0, count, rows))
        places = []
        for entry in entries:
            first = next_rows[entry.replica]
            place = slice(first, first + len(entry.next_tokens))
            next_rows[entry.replica] = place.stop
            places.append(place)
            positions = range(entry.stop - len(entry.next_tokens), entry.stop)
            arrays["known"][place] = entry.next_tokens
            arrays["positions"][place] = positions
            arrays["key"][place] = entry.key
            arrays["options"][place] = entry.options
            for row, position in enumerate(positions, first):
                if entry.history and entry.next_tokens[row - first] == PICK:
                    arrays["history"][row, : position + 1] = entry.history[: position + 1]
        return SamplingMetadata(**arrays), places


def _scores(output: SamplerOutput, place: Any, entry: BatchEntry) -> list[TokenScore]:
    tokens, logprobs = output.token[place].tolist(), output.logprob[place].tolist()
    listed = entry.options.logprobs
    if not listed:
        return list(map(TokenScore, tokens, logprobs, repeat(()), repeat(())))
    likeliest = output.likeliest[place][:, :listed].tolist()
    their_logprobs = output.their_logprobs[place][:, :listed].tolist()
    return list(map(TokenScore, tokens, logprobs, likeliest, their_logprobs))

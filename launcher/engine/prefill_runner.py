"""Runs inputs through the layers and gives their hidden states and logits. Nothing is sampled."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from launcher.engine.executor import Executor
from launcher.engine.packing import Input, InputChunk, Packer
from launcher.engine.programs import CACHE, ROWS, WEIGHTS, WHOLE, Program
from launcher.mesh.axes import DATA
from launcher.mesh.planner import Plan
from launcher.mesh.shapes import LOGIT_ROWS, PAGE, Work, WorkShape, cache_windows
from launcher.model.batch import Batch, BatchPart, padded_batch
from launcher.model.transformer import Transformer
from launcher.model.weights import Embedding, LayerNorm

_MOST_SEQS = 32  # in a step. Each takes a page, however short it is.


def prefill_shape(plan: Plan, work: Work) -> WorkShape:
    """The plan's shape for this work, with only the pages that one step needs: a finished input keeps none."""
    shape = plan.shape_for(work)
    max_seqs = min(shape.max_seqs, _MOST_SEQS)
    pages = max(shape.pages_per_seq, shape.prefill_rows // PAGE, max_seqs)
    return replace(shape, max_seqs=max_seqs, pages=min(shape.pages, pages))


@dataclass(frozen=True)
class PrefillStep:
    """A step's chunks and their batch. Its outputs are [replicas, rows, ...], with the needed rows first."""

    chunks: list[InputChunk]
    batch: Batch

    @property
    def replicas(self) -> int:
        return len(self.batch.num_logits)

    @property
    def rows(self) -> int:
        return len(self.batch.tokens) // self.replicas

    def places(self) -> Iterator[tuple[InputChunk, int, slice]]:
        """Each chunk, with its replica and its rows among the step's outputs."""
        next_rows = [0] * self.replicas
        for chunk in self.chunks:
            first = next_rows[chunk.replica]
            next_rows[chunk.replica] += chunk.num_outputs
            yield chunk, chunk.replica, slice(first, first + chunk.num_outputs)

    def logit_blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of output rows whose logits are made together, each with its count of real rows on every replica."""
        size = min(self.rows, LOGIT_ROWS)
        needed = np.asarray(self.batch.num_logits)
        for start in range(0, needed.max(), size):
            yield slice(start, start + size), np.clip(needed - start, 0, size)


class PrefillRunner:
    """Owns one key-value cache on the devices. Steps must run in the order in which they were made."""

    def __init__(self, executor: Executor, shape: WorkShape) -> None:
        self.executor = executor
        self.virtual_tokens = [0] * executor.spec.virtual_tokens  # the model knows them by position, not by id
        self._shape = shape
        self._replicas = executor.mesh.shape[DATA]
        self._transformer = Transformer(executor.spec, executor.kernels)
        self._cache = executor.empty_cache(shape)
        self._embed = Program("embed", self._transformer.embed, (WEIGHTS, ROWS), ROWS)
        self._layer = Program("layer", self._transformer.run_layers, (WEIGHTS, CACHE, ROWS, ROWS), (CACHE, ROWS), (1,))
        self._final_norm = Program("final_norm", self._normalized, (WEIGHTS, ROWS, ROWS, ROWS), ROWS)
        self._logits = Program("logit_block", self._logits_of, (WEIGHTS, ROWS, ROWS, ROWS), ROWS)
        self._gather = Program("gather", from_every_replica, (ROWS,), WHOLE)

    def steps(self, inputs: Iterable[Input]) -> Iterator[PrefillStep]:
        is_dynamic = self.executor.kernels.is_dynamic
        packer = Packer(self._shape, cache_windows(self.executor.spec), self._replicas, is_dynamic)
        for chunks in packer.steps(inputs):
            parts = []
            for chunk in chunks:
                tokens = chunk.input.tokens[chunk.start : chunk.stop]
                tables = packer.block_tables(chunk)
                parts.append(BatchPart(chunk.replica, chunk.start, tokens, tables, chunk.num_outputs))
            step = None if is_dynamic else packer.step_shape(chunks)
            rows = step.rows if step else self._shape.prefill_rows
            yield PrefillStep(chunks, padded_batch(parts, self._shape, self._replicas, rows, step))

    def last_hidden_states(self, step: PrefillStep) -> Array:
        """The step's outputs after the final norm, on the devices."""
        return self._normalize(self.executor.forward(self._shape, self._cache, step.batch), step.batch)

    def hidden_states(self, step: PrefillStep) -> Iterator[Array]:
        """Each layer's input, and then `last_hidden_states`. Every row's output must be needed, or rows would move."""
        x, context = self._embedded(step)
        for index in range(self.executor.spec.layers):
            yield x
            x = self._run_layer(self._layer, index, x, context, step)
        yield self._normalize(x, step.batch)

    def logits(self, hidden: Array, block: slice, counts: np.ndarray) -> Array:
        """The logits of one of a step's `logit_blocks`, on the devices, with the vocabulary's padding."""
        starts = np.full(self._replicas, block.start, np.int32)
        arguments = self.executor.weights.output_head, hidden, starts, counts
        logits: Array = self.executor.programs.run(self._logits, (block.stop - block.start,), len(hidden), *arguments)
        return logits

    def on_host(self, outputs: Array) -> np.ndarray:
        """Rows from the devices, as [replicas, rows, ...]."""
        if self.executor.programs.several_hosts:
            outputs = self.executor.programs.run(self._gather, (), (outputs.shape, outputs.dtype), outputs)
        return np.asarray(outputs).reshape(self._replicas, -1, *outputs.shape[1:])

    def _embedded(self, step: PrefillStep) -> Any:
        """The first layer's input, and the step's context."""
        tables = replace(self.executor.weights, layers=[], final_norm=None, head=None)
        return self.executor.programs.run(self._embed, (), self._sizes(step), tables, step.batch)

    def _run_layer(self, program: Program, index: int, x: Array, context: Any, step: PrefillStep) -> Any:
        """What a program that takes one layer, as `Transformer.run_layers` does, gives beside the cache."""
        span = slice(index, index + 1)
        layers = self.executor.weights.layers[span]
        sizes = self._sizes(step), jax.tree.structure(layers)  # which holds each matrix's storage
        arguments = layers, self._cache[span], x, context
        windows = self.executor.spec.windows[span]
        self._cache[span], output = self.executor.programs.run(program, (windows,), sizes, *arguments)
        return output

    def _sizes(self, step: PrefillStep) -> Hashable:
        return self._shape, step.batch.shape, len(step.batch.tokens)

    def _normalize(self, x: Array, batch: Batch) -> Array:
        arguments = self.executor.weights.final_norm, x, batch.logits_indices, batch.num_logits
        hidden: Array = self.executor.programs.run(self._final_norm, (), len(x), *arguments)
        return hidden

    # The rest is traced, and runs on each device.

    def _normalized(self, norm: LayerNorm | None, x: Array, logits_indices: Array, num_logits: Array) -> Array:
        needed = self._transformer.rows_for_logits(x, logits_indices, len(x))
        return self._transformer.normalize(needed, norm, num_logits)

    def _logits_of(self, rows: int, head: Embedding, hidden: Array, start: Array, count: Array) -> Array:
        block = jnp.take(hidden, start + jnp.arange(rows), axis=0, mode="clip")
        return self._transformer.logits(None, head, block, count)


def from_every_replica(rows: Array) -> Any:
    return jax.lax.all_gather(rows, DATA, tiled=True)

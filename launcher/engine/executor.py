"""Runs the model's programs on the mesh: embed, layers, logits and sample. Each is queued, and only tokens are read."""

from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from launcher.engine.programs import CACHE, ROWS, WEIGHTS, WHOLE, Program, ProgramRunner
from launcher.engine.sampler import Sampler, SamplerOutput, SamplerStages
from launcher.engine.sampling_metadata import SamplingMetadata
from launcher.engine.segments import cut_into_segments
from launcher.mesh.axes import DATA, MODEL, heads_per_shard
from launcher.mesh.shapes import LOGIT_ROWS, StepShape, WorkShape, cache_windows
from launcher.model.batch import Batch
from launcher.model.kv_cache import KVCache
from launcher.model.transformer import Transformer
from launcher.model.weights import Embedding, LayerNorm, Weights

MOST_STEPS = 8  # between two readings of tokens


class Executor:
    def __init__(self, transformer: Transformer, weights: Weights, mesh: Mesh, real_size: int) -> None:
        """Ids from `real_size` on are padding, and are never picked."""
        self.spec = transformer.spec
        self.kernels = transformer.kernels
        self.weights = weights
        self.mesh = mesh
        self.programs = ProgramRunner(mesh, (self.spec, real_size, self.kernels.identity))
        # Whether timings may decide the steps. Processes would disagree on them, and on an accelerator a step's size
        # changes its rounding, so that a seeded run would not repeat.
        self.follows_the_clock = self.kernels.is_dynamic and not self.programs.several_hosts
        self._transformer = transformer
        self._real_size = real_size
        self._tables = replace(weights, layers=[], final_norm=None, head=None)
        self._segments = cut_into_segments(self.spec, weights.layers, mesh.shape[MODEL], self.kernels.is_dynamic)

        for_host = WHOLE if self.programs.several_hosts else ROWS
        self._allocate = Program("cache", self._empty_cache, (), CACHE)
        self._copy = Program("copy", self._with_pages_copied, (CACHE, ROWS, ROWS), CACHE, (0,))
        self._embed = Program("embed", transformer.embed, (WEIGHTS, ROWS), ROWS)
        self._layers = Program("layers", transformer.run_layers, (WEIGHTS, CACHE, ROWS, ROWS), (CACHE, ROWS), (1,))
        self._logits = Program("logits", self._logits_of, (WEIGHTS, WEIGHTS, ROWS, ROWS, ROWS), ROWS)
        self._sample = Program("sample", self._sample_and_advance, (ROWS, ROWS, ROWS), (for_host, ROWS))
        self._decode = Program("decode", self._decode_loop, (WEIGHTS, CACHE, ROWS, ROWS, ROWS), (CACHE, for_host), (1,))

    def empty_cache(self, shape: WorkShape) -> KVCache:
        cache: KVCache = self.programs.run(self._allocate, (shape,), ())
        return cache

    def copy_pages(self, shape: WorkShape, cache: KVCache, sources: Any, targets: Any) -> None:
        """Copies pages within each layer's pool. Both lists are [copies, kinds of layer]."""
        cache[:] = self.programs.run(self._copy, (), shape, cache, sources, targets)

    def forward(self, shape: WorkShape, cache: KVCache, batch: Batch) -> Array:
        """The last layer's output. The cache's arrays are replaced by ones that take their memory."""
        sizes = shape, batch.shape, len(batch.tokens)
        x, context = self.programs.run(self._embed, (), sizes, self._tables, batch)
        for segment in self._segments:
            arguments = segment.layers, cache[segment.span], x, context
            cache[segment.span], x = self.programs.run(
                self._layers, (segment.windows,), (sizes, segment.kind), *arguments
            )
        output: Array = x
        return output

    def sample(self, x: Array, batch: Batch, metadata: SamplingMetadata, stages: SamplerStages | None) -> SamplerOutput:
        """What follows each of the batch's `logits_indices`, on the host."""
        rows = len(metadata.positions) // self.mesh.shape[DATA]
        if not self.kernels.is_dynamic and rows > LOGIT_ROWS and rows % LOGIT_ROWS == 0:
            return self._sample_in_blocks(x, batch, metadata, stages)
        output, _ = self._queue_sampling(x, batch, metadata, stages)
        return _on_host(output)

    def _sample_in_blocks(
        self, x: Array, batch: Batch, metadata: SamplingMetadata, stages: SamplerStages | None
    ) -> SamplerOutput:
        """As `sample`, LOGIT_ROWS at a time. The rows of a block that no replica needs are zeros."""
        replicas = self.mesh.shape[DATA]
        rows = len(metadata.positions) // replicas
        needed = np.asarray(batch.num_logits)
        indices = np.reshape(batch.logits_indices, (replicas, -1))
        outputs = []
        for start in range(0, needed.max(), LOGIT_ROWS):
            places = (rows * np.arange(replicas)[:, None] + start + np.arange(LOGIT_ROWS)).ravel()
            moved: Any = np.roll(indices, -start, axis=1).ravel()
            counts: Any = np.clip(needed - start, 0, LOGIT_ROWS)
            block = replace(batch, logits_indices=moved, num_logits=counts)
            output, _ = self._queue_sampling(x, block, jax.tree.map(itemgetter(places), metadata), stages)
            outputs.append(output)

        def joined(*blocks: np.ndarray) -> np.ndarray:
            rest = blocks[0].shape[1:]
            computed = np.concatenate([each.reshape(replicas, LOGIT_ROWS, *rest) for each in blocks], axis=1)
            every_row = np.zeros((replicas, rows, *rest), computed.dtype)
            every_row[:, : computed.shape[1]] = computed
            return every_row.reshape(replicas * rows, *rest)

        whole: SamplerOutput = jax.tree.map(joined, *jax.device_get(outputs))
        return whole

    def decode(
        self,
        shape: WorkShape,
        cache: KVCache,
        batch: Batch,
        metadata: SamplingMetadata,
        stages: SamplerStages | None,
        steps: list[StepShape],
    ) -> SamplerOutput:
        """Several decode steps, each queued before the last one's tokens are read. The results are [rows, steps]."""
        batch, metadata = self.programs.on_devices((batch, metadata))
        outputs = []
        for step in steps:
            batch = replace(batch, shape=step)
            x = self.forward(shape, cache, batch)
            output, (tokens, metadata) = self._queue_sampling(x, batch, metadata, stages)
            batch = replace(batch, tokens=tokens, positions=metadata.positions)
            outputs.append(output)
        stacked: SamplerOutput = jax.tree.map(lambda *parts: np.stack(parts, 1), *jax.device_get(outputs))
        return stacked

    def decode_in_one_program(
        self, shape: WorkShape, cache: KVCache, batch: Batch, metadata: SamplingMetadata, steps: int, weights: Weights
    ) -> SamplerOutput:
        """As `decode`, with a loop on the device, for dynamic kernels. `weights` may be the draft model's."""
        counts = np.full(self.mesh.shape[DATA], steps, np.int32)
        sizes = shape, weights is self.weights, metadata.rules is None
        cache[:], output = self.programs.run(self._decode, (), sizes, weights, cache, batch, metadata, counts)
        return _on_host(output)

    def _queue_sampling(self, x: Array, batch: Batch, metadata: SamplingMetadata, stages: SamplerStages | None) -> Any:
        rows = len(metadata.positions) // self.mesh.shape[DATA]
        head = self.weights.output_head
        arguments = self.weights.final_norm, head, x, batch.logits_indices, batch.num_logits
        logits = self.programs.run(self._logits, (rows,), len(x), *arguments)
        sizes = rows, metadata.rules is None
        return self.programs.run(self._sample, (stages,), sizes, logits, metadata, batch.num_logits)

    # The rest is traced, and runs on each device.

    def _empty_cache(self, shape: WorkShape) -> KVCache:
        heads = heads_per_shard(self.spec, self.mesh.shape[MODEL])
        return [
            None if window == 0 else self.kernels.empty_cache(shape.pool_pages(window), heads, self.spec.head_dim)
            for window in self.spec.windows
        ]

    def _with_pages_copied(self, cache: KVCache, sources: Array, targets: Array) -> KVCache:
        def copied(kind: int, pool: Array) -> Array:
            return pool.at[targets[:, kind]].set(pool[sources[:, kind]], mode="drop")

        kinds = cache_windows(self.spec)
        return [
            None if layer is None else jax.tree.map(partial(copied, kinds.index(window)), layer)
            for layer, window in zip(cache, self.spec.windows, strict=True)
        ]

    def _logits_of(
        self, rows: int, norm: LayerNorm | None, head: Embedding, x: Array, logits_indices: Array, num_logits: Array
    ) -> Array:
        hidden = self._transformer.rows_for_logits(x, logits_indices, rows)
        return self._transformer.logits(norm, head, hidden, num_logits)

    def _sample_rows(
        self, stages: SamplerStages | None, logits: Array, metadata: SamplingMetadata, num_logits: Array
    ) -> SamplerOutput:
        sampler = Sampler(self.spec.vocab_size, self._real_size, stages)
        output: SamplerOutput = self.kernels.map_rows(sampler.sample, num_logits, logits, metadata)
        return output

    def _sample_and_advance(
        self, stages: SamplerStages | None, logits: Array, metadata: SamplingMetadata, num_logits: Array
    ) -> Any:
        """The rows' results, and the tokens and metadata of a decode step that follows, for `decode`."""
        output = self._sample_rows(stages, logits, metadata, num_logits)
        following = None if self.kernels.is_dynamic else (output.token, metadata.after(output.token))
        return self._to_every_host(output), following

    def _decode_loop(
        self, weights: Weights, cache: KVCache, batch: Batch, metadata: SamplingMetadata, steps: Array
    ) -> tuple[KVCache, Any]:
        def sample(hidden: Array, metadata: SamplingMetadata) -> SamplerOutput:
            head = weights.output_head
            logits = self._transformer.logits(weights.final_norm, head, hidden, batch.num_logits)
            return self._sample_rows(None, logits, metadata, batch.num_logits)

        def advance(step: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
            cache, tokens, metadata, outputs = state
            x, context = self._transformer.embed(weights, replace(batch, tokens=tokens, positions=metadata.positions))
            cache, x = self._transformer.run_layers(self.spec.windows, weights.layers, cache, x, context)
            output = sample(x, metadata)
            outputs = jax.tree.map(lambda every, latest: every.at[:, step].set(latest), outputs, output)
            return cache, output.token, metadata.after(output.token), outputs

        def for_every_step(part: Any) -> Array:
            return jnp.zeros((len(part), MOST_STEPS, *part.shape[1:]), part.dtype)

        one = jax.eval_shape(sample, jnp.zeros((len(batch.tokens), self.spec.width), jnp.float32), metadata)
        first = cache, batch.tokens, metadata, jax.tree.map(for_every_step, one)
        cache, _, _, outputs = jax.lax.fori_loop(0, steps[0], advance, first)
        return cache, self._to_every_host(outputs)

    def _to_every_host(self, results: Any) -> Any:
        """Any process may be the one that schedules, so each gets every replica's tokens."""
        return jax.lax.all_gather(results, DATA, tiled=True) if self.programs.several_hosts else results


def _on_host(output: Any) -> SamplerOutput:
    on_host: SamplerOutput = jax.tree.map(np.asarray, output)
    return on_host

"""The compiled programs, and the arrays that they work on. Per-step arrays hold each data replica's part in turn."""

import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from launcher.engine.sampler import SamplerOutput, SamplerStages, SamplingMetadata, sample_token
from launcher.mesh.axes import DATA, MODEL, heads_per_shard
from launcher.mesh.shapes import WorkShape
from launcher.model.batch import Batch
from launcher.model.kv_cache import KVCache
from launcher.model.transformer import Transformer
from launcher.model.weights import Embedding, LayerNorm, Weights
from launcher.runtime.compile_cache import compile_cached

MOST_STEPS = 8  # in one dispatch
_WEIGHTS, _ROWS, _CACHE = PartitionSpec(MODEL), PartitionSpec(DATA), PartitionSpec(DATA, MODEL)


class Executor:
    """Each program is compiled on first use, once for each step of the ladder."""

    def __init__(self, transformer: Transformer, weights: Weights, mesh: Mesh, real_size: int) -> None:
        self.weights, self.mesh, self.real_size, self.spec = weights, mesh, real_size, transformer.spec
        self.compiled: dict[Hashable, jax.stages.Compiled] = {}
        self._thread = threading.local()
        self._transformer, self.kernels = transformer, transformer.kernels
        self.several_hosts = jax.process_count() > 1 and mesh.is_multi_process
        self._for_host = PartitionSpec() if self.several_hosts else _ROWS

    @property
    def compile_seconds(self) -> float:
        """This thread's own: with another's, its clock could run backwards."""
        return getattr(self._thread, "compile_seconds", 0.0)

    @compile_seconds.setter
    def compile_seconds(self, seconds: float) -> None:
        self._thread.compile_seconds = seconds

    def clock(self) -> float:
        """Seconds, with compiling left out."""
        return time.perf_counter() - self.compile_seconds

    def decode_rows(self, shape: WorkShape) -> int:
        return max(shape.slots, self.kernels.spare_rows)

    def empty_cache(self, shape: WorkShape) -> KVCache:
        cache: KVCache = self._run(("cache", shape), lambda: self._jit(partial(self._empty_cache, shape), (), _CACHE))
        return cache

    def copy_slot(self, shape: WorkShape, cache: KVCache, source_and_target: np.ndarray) -> KVCache:
        jitted = partial(self._jit, _copy_slot, (_CACHE, _ROWS), _CACHE, donate_argnums=0)
        copied: KVCache = self._run(("copy", shape), jitted, cache, source_and_target)
        return copied

    def step(self, shape: WorkShape, cache: KVCache, batch: Batch) -> tuple[KVCache, Array, Array]:
        """The new cache, which takes the old one's memory; the wanted rows' hidden states; their first few."""
        key = ("step", shape)
        cache, every_row, first_rows = self._run(key, partial(self.jitted_step, shape), self.weights, cache, batch)
        return cache, every_row, first_rows

    def sample(
        self, stages: SamplerStages, hidden: Array, settings: SamplingMetadata, num_tokens: Array
    ) -> SamplerOutput:
        """What follows each live row, on the host."""
        inputs, weights = (_WEIGHTS, _WEIGHTS, _ROWS, _ROWS, _ROWS), self.weights

        def sample(*arguments: Any) -> Any:
            return self._to_every_host(self._sample(stages, *arguments))

        arguments = weights.final_norm, weights.head or weights.embedding, hidden, settings, num_tokens
        jitted = partial(self._jit, sample, inputs, self._for_host)
        return _on_host(self._run(("sample", stages, len(hidden)), jitted, *arguments))

    def decode_steps(
        self, weights: Weights, shape: WorkShape, stages: SamplerStages, cache: KVCache, *batch_settings_steps: Any
    ) -> tuple[KVCache, SamplerOutput]:
        """Several decoding steps in one dispatch. The choices are [rows, MOST_STEPS], on the host."""
        key, jitted = (
            ("decode_steps", shape, stages, weights is self.weights),
            partial(self.jitted_decode_steps, stages),
        )
        cache, choices = self._run(key, jitted, weights, cache, *batch_settings_steps)
        return cache, _on_host(choices)

    def jitted_step(self, shape: WorkShape) -> Any:
        step = partial(self._step, self.decode_rows(shape))
        return self._jit(step, (_WEIGHTS, _CACHE, _ROWS), (_CACHE, _ROWS, _ROWS), donate_argnums=1)

    def jitted_decode_steps(self, stages: SamplerStages) -> Any:
        inputs = _WEIGHTS, _CACHE, _ROWS, _ROWS, _ROWS
        return self._jit(partial(self._decode_steps, stages), inputs, (_CACHE, self._for_host), donate_argnums=1)

    def _empty_cache(self, shape: WorkShape) -> KVCache:
        spec = self.spec
        empty = partial(self.kernels.empty_cache, shape.slots, heads_per_shard(spec, self.mesh.shape[MODEL]))
        return [None if window == 0 else empty(shape.cache_length(window), spec.head_dim) for window in spec.windows]

    def _step(self, first: int, weights: Weights, cache: KVCache, batch: Batch) -> tuple[KVCache, Array, Array]:
        hidden, cache = self._transformer.hidden_states(weights, cache, batch)
        return cache, hidden, hidden[:first]

    def _sample(
        self,
        stages: SamplerStages,
        norm: LayerNorm | None,
        head: Embedding,
        hidden: Array,
        settings: SamplingMetadata,
        num_tokens: Array,
    ) -> Any:
        sample = partial(sample_token, stages=stages, vocab_size=self.spec.vocab_size, real_size=self.real_size)
        return self.kernels.map_rows(
            sample, num_tokens, self._transformer.logits(norm, head, hidden, num_tokens), settings
        )

    def _decode_steps(
        self,
        stages: SamplerStages,
        weights: Weights,
        cache: KVCache,
        batch: Batch,
        settings: SamplingMetadata,
        steps: Array,
    ) -> tuple[KVCache, Any]:
        head = weights.head or weights.embedding

        def sample(hidden: Array, settings: SamplingMetadata) -> Any:
            return self._sample(stages, weights.final_norm, head, hidden, settings, batch.num_logits)

        def advance(step: Array, state: tuple[Any, ...]) -> tuple[Any, ...]:
            cache, tokens, settings, choices = state
            now = replace(batch, tokens=tokens, positions=batch.positions + step)
            hidden, cache = self._transformer.hidden_states(weights, cache, now)
            choice = sample(hidden, settings)
            choices = jax.tree.map(lambda every, latest: every.at[:, step].set(latest), choices, choice)
            return cache, choice.token, settings.after(choice.token, now.positions + 1), choices

        one = jax.eval_shape(sample, jnp.zeros((len(batch.tokens), self.spec.width), jnp.float32), settings)
        empty = jax.tree.map(lambda part: jnp.zeros((len(part), MOST_STEPS, *part.shape[1:]), part.dtype), one)
        cache, _, _, choices = jax.lax.fori_loop(0, steps[0], advance, (cache, batch.tokens, settings, empty))
        return cache, self._to_every_host(choices)

    def _to_every_host(self, results: Any) -> Any:
        """Each process runs the same schedule, so each needs every replica's tokens."""
        return jax.lax.all_gather(results, DATA, tiled=True) if self.several_hosts else results

    def _rows_on_devices(self, rows: Any) -> Any:
        if not isinstance(rows, np.ndarray):
            return rows
        return jax.make_array_from_callback(rows.shape, NamedSharding(self.mesh, _ROWS), rows.__getitem__)

    def _jit(self, function: Callable[..., Any], inputs: Any, outputs: Any, **options: Any) -> Any:
        """`function` on every device. `inputs` and `outputs` say how each array is split."""
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
        placed_in, placed_out = jax.tree.map(partial(NamedSharding, self.mesh), (inputs, outputs))
        return jax.jit(mapped, in_shardings=placed_in, out_shardings=placed_out, **options)

    def _run(self, key: Hashable, jitted: Callable[[], Any], *arguments: Any) -> Any:
        if self.several_hosts:
            arguments = jax.tree.map(self._rows_on_devices, arguments)
        if key not in self.compiled:
            started = time.perf_counter()
            identity = key, self.spec, self.real_size, self.kernels.identity
            self.compiled[key] = compile_cached(identity, jitted, arguments, self.mesh)
            self.compile_seconds += time.perf_counter() - started
        return self.compiled[key](*arguments)


def _on_host(choice: Any) -> SamplerOutput:
    return SamplerOutput._make(None if part is None else np.asarray(part) for part in choice)


def _copy_slot(cache: KVCache, source_and_target: Array) -> KVCache:
    source, target = source_and_target
    copied: KVCache = jax.tree.map(
        lambda part: jax.lax.dynamic_update_index_in_dim(part, part[source], target, 0), cache
    )
    return copied

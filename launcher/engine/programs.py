"""The compiled programs, and the arrays that they work on. Per-step arrays hold each data replica's part in turn."""

import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from launcher.engine.compile_cache import compile_or_recall
from launcher.engine.sampling import RowSettings, Stages, pick_token, token_logprob
from launcher.mesh.axes import DATA, MODEL, share_size
from launcher.mesh.shapes import WorkShape
from launcher.model.arrays import Batch, Cache, LayerCache, Weights
from launcher.model.transformer import Transformer

_WEIGHTS, _ROWS, _CACHE = PartitionSpec(MODEL), PartitionSpec(DATA), PartitionSpec(DATA, MODEL)


class Programs:
    """Each program is compiled on first use, once for each step of the ladder."""

    def __init__(self, transformer: Transformer, weights: Weights, mesh: Mesh, real_size: int) -> None:
        self.weights, self.mesh, self.real_size, self.spec = weights, mesh, real_size, transformer.spec
        self.compiled: dict[Hashable, jax.stages.Compiled] = {}
        self.compile_seconds = 0.0
        self._transformer, self._kernels = transformer, transformer.kernels
        self._several_hosts = jax.process_count() > 1 and mesh.is_multi_process
        self._for_host = PartitionSpec() if self._several_hosts else _ROWS

    def empty_cache(self, shape: WorkShape) -> Cache:
        cache: Cache = self._run(("cache", shape), lambda: self._jit(partial(self._empty_cache, shape), (), _CACHE))
        return cache

    def step(self, shape: WorkShape, cache: Cache, batch: Batch) -> tuple[Cache, Array, Array]:
        """The new cache, which takes the old one's memory; every row's hidden state; the wanted rows' logits."""
        key = ("step", shape, len(batch.tokens))
        cache, hidden, logits = self._run(key, self.jitted_step, self.weights, cache, batch)
        return cache, hidden, logits

    def jitted_step(self) -> Any:
        return self._jit(self._step, (_WEIGHTS, _CACHE, _ROWS), (_CACHE, _ROWS, _ROWS), donate_argnums=1)

    def score(self, hidden: Array, following: np.ndarray, live: Array) -> np.ndarray:
        """Each row's log-probability of the token that follows it."""
        jitted = partial(self._jit, self._score, (_WEIGHTS, _ROWS, _ROWS, _ROWS), self._for_host)
        return np.asarray(self._run(("score", len(following)), jitted, self.weights, hidden, following, live))

    def pick(self, stages: Stages, logits: Array, settings: RowSettings, live: Array) -> tuple[list[int], list[float]]:
        """Each row's next token and its log-probability."""
        jitted = partial(self._jit, partial(self._pick, stages), (_ROWS, _ROWS, _ROWS), self._for_host)
        tokens, logprobs = self._run(("pick", stages, len(logits)), jitted, logits, settings, live)
        return np.asarray(tokens).tolist(), np.asarray(logprobs).tolist()

    def _empty_cache(self, shape: WorkShape) -> Cache:
        spec = self.spec
        heads = share_size(spec, "heads", self.mesh.shape[MODEL]) // spec.head_dim

        def layer(window: int | None) -> LayerCache:
            parts = self._kernels.cache_shapes(shape.cache_length(window), spec.head_dim)
            return LayerCache(*(jnp.zeros((shape.slots, heads, *part), jnp.float32) for part in parts))

        return [None if window == 0 else layer(window) for window in spec.windows]

    def _step(self, weights: Weights, cache: Cache, batch: Batch) -> tuple[Cache, Array, Array]:
        hidden, cache = self._transformer.hidden_states(weights, cache, batch)
        return cache, hidden, self._transformer.logits(weights, hidden[batch.wanted], batch.wanted_count)

    def _score(self, weights: Weights, hidden: Array, following: Array, live: Array) -> Any:
        logits = self._transformer.logits(weights, hidden, live)
        return self._to_every_host(self._kernels.map_rows(token_logprob, live, logits, following))

    def _pick(self, stages: Stages, logits: Array, settings: RowSettings, live: Array) -> Any:
        pick = partial(pick_token, real_size=self.real_size, logprob=stages.logprob)
        return self._to_every_host(self._kernels.map_rows(pick, live, logits, settings))

    def _to_every_host(self, results: Any) -> Any:
        """Each process runs the same schedule, so each needs every replica's tokens."""
        return jax.lax.all_gather(results, DATA, tiled=True) if self._several_hosts else results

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
        if self._several_hosts:
            arguments = jax.tree.map(self._rows_on_devices, arguments)
        if key not in self.compiled:
            started = time.perf_counter()
            self.compiled[key] = compile_or_recall(jitted().lower(*arguments), self.mesh)
            self.compile_seconds += time.perf_counter() - started
        return self.compiled[key](*arguments)

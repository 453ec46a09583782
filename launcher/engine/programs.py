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
from launcher.model.arrays import Batch, LayerCache, Weights
from launcher.model.transformer import Transformer

_WEIGHTS, _ROWS, _CACHE = PartitionSpec(MODEL), PartitionSpec(DATA), PartitionSpec(DATA, MODEL)


class Programs:
    """Each program is compiled on first use, once for each step of the ladder."""

    def __init__(self, transformer: Transformer, weights: Weights, mesh: Mesh, real_size: int) -> None:
        self.weights, self.mesh, self.real_size, self.spec = weights, mesh, real_size, transformer.spec
        self.compiled: dict[Hashable, jax.stages.Compiled] = {}
        self.compile_seconds = 0.0
        self._transformer, self._kernels = transformer, transformer.kernels

    def empty_cache(self, shape: WorkShape) -> list[LayerCache]:
        cache: list[LayerCache] = self._run(("cache", shape), partial(self._empty_cache, shape), [], _CACHE)
        return cache

    def step(self, shape: WorkShape, cache: list[LayerCache], batch: Batch) -> tuple[list[LayerCache], Array, Array]:
        """The new cache, which takes the old one's memory; every row's hidden state; the wanted rows' logits."""
        inputs = [(self.weights, _WEIGHTS), (cache, _CACHE), (batch, _ROWS)]
        key = ("step", shape, len(batch.tokens))
        cache, hidden, logits = self._run(key, self._step, inputs, (_CACHE, _ROWS, _ROWS), donate_argnums=1)
        return cache, hidden, logits

    def score(self, hidden: Array, following: np.ndarray, live: Array) -> np.ndarray:
        """Each row's log-probability of the token that follows it."""
        inputs = [(self.weights, _WEIGHTS), (hidden, _ROWS), (following, _ROWS), (live, _ROWS)]
        return np.asarray(self._run(("score", len(following)), self._score, inputs, _ROWS))

    def pick(self, stages: Stages, logits: Array, settings: RowSettings, live: Array) -> tuple[list[int], list[float]]:
        """Each row's next token and its log-probability."""
        inputs = [(logits, _ROWS), (settings, _ROWS), (live, _ROWS)]
        tokens, logprobs = self._run(("pick", stages, len(logits)), partial(self._pick, stages), inputs, _ROWS)
        return np.asarray(tokens).tolist(), np.asarray(logprobs).tolist()

    def _empty_cache(self, shape: WorkShape) -> list[LayerCache]:
        spec = self.spec
        heads = share_size(spec, "heads", self.mesh.shape[MODEL]) // spec.head_dim
        layers = (self._kernels.cache_shapes(shape.cache_length(window), spec.head_dim) for window in spec.windows)
        return [
            LayerCache(*(jnp.zeros((shape.slots, heads, *part), jnp.float32) for part in layer)) for layer in layers
        ]

    def _step(self, weights: Weights, cache: list[LayerCache], batch: Batch) -> tuple[list[LayerCache], Array, Array]:
        hidden, cache = self._transformer.hidden_states(weights, cache, batch)
        return cache, hidden, self._transformer.logits(weights, hidden[batch.wanted], batch.wanted_count)

    def _score(self, weights: Weights, hidden: Array, following: Array, live: Array) -> Any:
        return self._kernels.map_rows(token_logprob, live, self._transformer.logits(weights, hidden, live), following)

    def _pick(self, stages: Stages, logits: Array, settings: RowSettings, live: Array) -> Any:
        pick = partial(pick_token, real_size=self.real_size, logprob=stages.logprob)
        return self._kernels.map_rows(pick, live, logits, settings)

    def _run(
        self, key: Hashable, function: Callable[..., Any], inputs: list[tuple[Any, Any]], outputs: Any, **options: Any
    ) -> Any:
        """Runs `function` on every device. `inputs` pairs each argument with how it is split."""
        arguments = [argument for argument, _ in inputs]
        if key not in self.compiled:
            started, splits = time.perf_counter(), tuple(split for _, split in inputs)
            mapped = jax.shard_map(function, mesh=self.mesh, in_specs=splits, out_specs=outputs, check_vma=False)
            placed_in, placed_out = jax.tree.map(partial(NamedSharding, self.mesh), (splits, outputs))
            jitted = jax.jit(mapped, in_shardings=placed_in, out_shardings=placed_out, **options)
            self.compiled[key] = compile_or_recall(jitted.lower(*arguments), self.mesh)
            self.compile_seconds += time.perf_counter() - started
        return self.compiled[key](*arguments)

"""Reads a checkpoint onto the mesh, as the transformer's weights."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from launcher.checkpoints.checksum import checks_deferred
from launcher.checkpoints.keeping import keeping_reads
from launcher.checkpoints.tensor import Tensor, same_values
from launcher.loader.matrices import MatrixLoader
from launcher.loader.pipeline import Pipeline
from launcher.loader.placement import Placement
from launcher.mesh.axes import shard_slice
from launcher.mesh.memory import most_weights_loading
from launcher.model.kernels import Kernels
from launcher.model.rope import rope_cos_sin_table
from launcher.model.weights import Attention, Layer, LayerNorm, Mlp, Weights
from launcher.runtime.process_group import ProcessGroup
from launcher.spec import ModelSpec

_QKV = ("query", "key", "value")
_FEWEST_MATRICES_AT_ONCE = 3  # one being read, one laid out, and one on its way to the devices


class WeightLoader:
    def __init__(
        self,
        spec: ModelSpec,
        tensors: Mapping[str, Tensor],
        precision: str,
        placement: Placement,
        kernels: Kernels,
        group: ProcessGroup,
    ) -> None:
        self._spec = spec
        self._tensors = tensors
        self._placement = placement
        self._group = group
        self._kernels = kernels
        self._pipeline = Pipeline(max(_FEWEST_MATRICES_AT_ONCE, kernels.loading_threads), most_weights_loading(spec))
        self._matrices = MatrixLoader(spec, tensors, precision, placement, kernels, group, self._pipeline)

    @property
    def bytes_by_type(self) -> Counter[str]:
        """The size of the matrices in one replica of the model."""
        return sum(self._matrices.sizes, Counter())

    def load(self, on_progress: Callable[[float], None]) -> Weights:
        with checks_deferred(), self._pipeline:
            weights: Weights = jax.tree.map(_loaded, self._start(on_progress))
        on_progress(1)
        return weights

    def _start(self, on_progress: Callable[[float], None]) -> Weights:
        """The weights, with a future in the place of each matrix."""
        spec = self._spec
        # The tables go first: the largest tensors are read while little else is in memory.
        embedding, head = self._embedding_and_head()
        positions = self._embedding("positions") if spec.positions == "learned" else None
        rope_cos_sin = self._replicated(rope_cos_sin_table(spec)) if spec.positions == "rotary" else None
        layers = []
        for index in range(spec.layers):
            layers.append(self._layer(index))
            on_progress(index / spec.layers)
        embedding_bias = self._vector("embedding.bias")
        final_norm = self._norm("final_norm")
        soft_prompt = self._vector("soft_prompt.weight")
        return Weights(embedding, embedding_bias, positions, rope_cos_sin, layers, final_norm, head, soft_prompt)

    def _embedding_and_head(self) -> tuple[Any, Any]:
        """The two tables. The head is None if it is the embedding, or repeats it."""
        with keeping_reads() as compared:
            is_tied = self._spec.tied_head or all(self._group.gather(self._head_repeats_embedding()))
        embedding = self._embedding("embedding", biases=["head"] if is_tied else [])
        head = None if is_tied else self._embedding("head", biases=["head"])
        last = head or embedding
        last.add_done_callback(lambda _: compared.clear())  # until then, what was compared serves the loading
        return embedding, head

    def _embedding(self, name: str, biases: Sequence[str] = ()) -> Any:
        return self._matrices.embedding(name, biases)

    def _linear(self, *names: str) -> Any:
        return self._matrices.linear(*names)

    def _head_repeats_embedding(self) -> bool:
        head = self._tensors["head.weight"].transposed()
        embedding = self._tensors["embedding.weight"].transposed()
        parts = [shard_slice(self._spec, "vocab", self._placement.shards, shard) for shard in self._placement.own]
        return all(same_values(head[part], embedding[part]) for part in parts)

    def _layer(self, index: int) -> Layer:
        name = f"layers.{index}"
        macaron = self._mlp(f"{name}.macaron") if self._spec.macaron else None
        if self._spec.windows[index] == 0:
            return Layer(macaron, None, self._mlp(f"{name}.mlp"))
        is_fused = self._fuses_up_proj(name)
        return Layer(macaron, self._attention(name, is_fused), self._mlp(f"{name}.mlp", is_fused))

    def _fuses_up_proj(self, layer: str) -> bool:
        """Whether the MLP's first matrix joins attention's, as one product of their common input.

        The CPU kernels fuse the activation instead. Where an adapter has widened some, joining would widen them all.
        """
        if not self._spec.shared_norm or self._kernels.is_dynamic:
            return False
        sizes = {self._tensors[f"{layer}.{part}.weight"].dtype.itemsize for part in (*_QKV, "mlp_in")}
        return len(sizes) == 1

    def _attention(self, layer: str, is_fused: bool) -> Attention:
        parts = (*_QKV, "mlp_in") if is_fused else _QKV
        return Attention(
            norm=self._norm(f"{layer}.attention_norm"),
            qkv_proj=self._linear(*(f"{layer}.{part}" for part in parts)),
            out_proj=self._linear(f"{layer}.attention_out"),
            scale=self._scale(f"{layer}.attention_scale", 1),
        )

    def _mlp(self, name: str, is_fused: bool = False) -> Mlp:
        return Mlp(
            norm=self._norm(f"{name}_norm"),
            up_proj=None if is_fused else self._linear(f"{name}_in"),
            down_proj=self._linear(f"{name}_out"),
            scale=self._scale(f"{name}_scale", 0.5 if self._spec.macaron else 1),
        )

    def _scale(self, name: str, factor: float) -> Any:
        """What a branch's output is multiplied by: `factor` and any learnt number. None stands for 1."""
        if learnt := self._tensors.get(f"{name}.weight"):
            factor *= float(learnt.read())
        return None if factor == 1 else self._replicated(np.full(1, factor, np.float32))

    def _norm(self, name: str) -> LayerNorm | None:
        if f"{name}.weight" not in self._tensors:
            return None
        return LayerNorm(self._vector(f"{name}.weight"), self._vector(f"{name}.bias"))

    def _vector(self, name: str) -> Any:
        tensor = self._tensors.get(name)
        return self._replicated(tensor.read().astype(np.float32)) if tensor else None

    def _replicated(self, array: np.ndarray) -> Any:
        return self._placement.place(lambda _: array)


def _loaded(leaf: object) -> object:
    return leaf.result() if isinstance(leaf, Future) else leaf

"""Reads a checkpoint onto the mesh, as the transformer's weights."""

from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from launcher.checkpoints.tensor import Tensor, same_values
from launcher.loader.matrices import MatrixLoader
from launcher.loader.placement import Placement
from launcher.mesh.axes import shard_slice
from launcher.model.kernels import Kernels
from launcher.model.rope import rope_cos_sin_table
from launcher.model.weights import Attention, Layer, LayerNorm, Mlp, Weights
from launcher.runtime.process_group import ProcessGroup
from launcher.spec import ModelSpec

_LAYERS_AT_ONCE = 3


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
        # Matrices with one input make one product, except in the CPU kernels, which fuse the activation.
        self._fuses_up_proj = spec.shared_norm and not kernels.is_dynamic
        self._matrices = MatrixLoader(spec, tensors, precision, placement, kernels, group)

    @property
    def bytes_by_type(self) -> Counter[str]:
        """The size of the matrices in one replica of the model."""
        return sum(self._matrices.sizes, Counter())

    def load(self, on_progress: Callable[[float], None]) -> Weights:
        spec = self._spec
        # The tables go first: the largest tensors are read while little else is in memory.
        is_tied = spec.tied_head or all(self._group.gather(self._head_repeats_embedding()))
        embedding = self._matrices.embedding("embedding", biases=["head"] if is_tied else [])
        head = None if is_tied else self._matrices.embedding("head", biases=["head"])
        positions = self._matrices.embedding("positions") if spec.positions == "learned" else None
        rope_cos_sin = self._replicated(rope_cos_sin_table(spec)) if spec.positions == "rotary" else None
        layers = []
        # One layer's reading overlaps another's copying, unless processes must agree on their types in order.
        with ThreadPoolExecutor(1 if self._group.cluster else _LAYERS_AT_ONCE) as pool:
            for layer in pool.map(self._layer, range(spec.layers)):
                layers.append(layer)
                on_progress(len(layers) / spec.layers)
        embedding_bias = self._vector("embedding.bias")
        return Weights(embedding, embedding_bias, positions, rope_cos_sin, layers, self._norm("final_norm"), head)

    def _head_repeats_embedding(self) -> bool:
        head = self._tensors["head.weight"].transposed()
        embedding = self._tensors["embedding.weight"].transposed()
        parts = [shard_slice(self._spec, "vocab", self._placement.shards, shard) for shard in self._placement.own]
        return all(same_values(head[part], embedding[part]) for part in parts)

    def _layer(self, index: int) -> Layer:
        name = f"layers.{index}"
        macaron = self._mlp(f"{name}.macaron") if self._spec.macaron else None
        attention = self._attention(name) if self._spec.windows[index] != 0 else None
        is_fused = self._fuses_up_proj and attention is not None
        return Layer(macaron, attention, self._mlp(f"{name}.mlp", is_fused))

    def _attention(self, layer: str) -> Attention:
        parts = ["query", "key", "value"]
        if self._fuses_up_proj:
            parts.append("mlp_in")
        return Attention(
            norm=self._norm(f"{layer}.attention_norm"),
            qkv_proj=self._matrices.linear(*(f"{layer}.{part}" for part in parts)),
            out_proj=self._matrices.linear(f"{layer}.attention_out"),
            scale=self._scale(f"{layer}.attention_scale", 1),
        )

    def _mlp(self, name: str, is_fused: bool = False) -> Mlp:
        return Mlp(
            norm=self._norm(f"{name}_norm"),
            up_proj=None if is_fused else self._matrices.linear(f"{name}_in"),
            down_proj=self._matrices.linear(f"{name}_out"),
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

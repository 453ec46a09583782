"""Which canonical tensor goes where in the transformer's weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from launcher.model.rope import rope_cos_sin_table
from launcher.model.weights import Attention, Layer, LayerNorm, Mlp, Weights
from launcher.spec import ModelSpec

QKV = ("query", "key", "value")


class WeightAssembler(ABC):
    """Builds `Weights` from tensors by canonical name. A subclass says how each kind of array is made."""

    def __init__(self, spec: ModelSpec, names: Container[str]) -> None:
        self._spec = spec
        self._names = names

    def assemble(self, on_progress: Callable[[float], None] = lambda _: None) -> Weights:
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

    @abstractmethod
    def _embedding_and_head(self) -> tuple[Any, Any]:
        """`_tables`, once it is known whether they are tied."""

    @abstractmethod
    def _embedding(self, name: str, biases: Sequence[str] = ()) -> Any:
        """The named table, with the biases of these modules."""

    @abstractmethod
    def _linear(self, *names: str) -> Any:
        """The named matrices side by side, with their biases."""

    @abstractmethod
    def _float32(self, name: str) -> Any:
        """The whole of a small tensor."""

    @abstractmethod
    def _replicated(self, array: Any) -> Any:
        """The array as every device holds it."""

    def _fuses_up_proj(self, layer: str) -> bool:
        """Whether the MLP's first matrix joins attention's, as one product of their common input."""
        return False

    def _tables(self, is_tied: bool) -> tuple[Any, Any]:
        """The embedding, and the head or None. A tied head's bias goes with the embedding."""
        embedding = self._embedding("embedding", biases=["head"] if is_tied else [])
        head = None if is_tied else self._embedding("head", biases=["head"])
        return embedding, head

    def _layer(self, index: int) -> Layer:
        name = f"layers.{index}"
        macaron = self._mlp(f"{name}.macaron") if self._spec.macaron else None
        if self._spec.windows[index] == 0:
            return Layer(macaron, None, self._mlp(f"{name}.mlp"))
        is_fused = self._fuses_up_proj(name)
        return Layer(macaron, self._attention(name, is_fused), self._mlp(f"{name}.mlp", is_fused))

    def _attention(self, layer: str, is_fused: bool) -> Attention:
        parts = (*QKV, "mlp_in") if is_fused else QKV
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
        scale = np.full(1, factor, np.float32)
        if f"{name}.weight" in self._names:
            return self._replicated(self._float32(f"{name}.weight") * scale)
        return None if factor == 1 else self._replicated(scale)

    def _norm(self, name: str) -> LayerNorm | None:
        if f"{name}.weight" not in self._names:
            return None
        return LayerNorm(self._vector(f"{name}.weight"), self._vector(f"{name}.bias"))

    def _vector(self, name: str) -> Any:
        return self._replicated(self._float32(name)) if name in self._names else None

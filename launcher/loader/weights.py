"""Reads the checkpoint onto the mesh, one matrix at a time. A process reads only its own devices' slices."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from launcher.checkpoints.tensor import Piece, Tensor, rounded, same_values
from launcher.loader.placement import Placement
from launcher.loader.precision import as_exact_type, exact_types, floating_type
from launcher.loader.quantization import quantize_embedding, quantize_linear
from launcher.mesh.axes import MESH_AXIS, shard_size, shard_slice
from launcher.model.kernels import Kernels
from launcher.model.transformer import rope_cos_sin_table
from launcher.model.weights import Branch, Embedding, Layer, LayerNorm, Linear, Weights
from launcher.runtime.process_group import ProcessGroup
from launcher.spec import ModelSpec
from launcher.storage import STORAGES, Storage, asked_storage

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
        self._spec, self._tensors, self._precision = spec, tensors, precision
        self._placement, self._kernels, self._group = placement, kernels, group
        self._described, self._shards = spec.tensors(), placement.shards
        self._sizes: list[Counter[str]] = []

    @property
    def bytes_by_type(self) -> Counter[str]:
        """Of one copy of the model."""
        return sum(self._sizes, Counter())

    def load(self, on_progress: Callable[[float], None]) -> Weights:
        spec = self._spec
        # The tables go first: the largest tensors are read while little else is in memory.
        tied = spec.tied_head or all(self._group.gather(self._head_repeats_embedding()))
        embedding = self._table("embedding", biases=["head"] if tied else [])
        head = None if tied else self._table("head", biases=["head"])
        positions = None if spec.rotary_dims else self._table("positions", biases=[])
        turns = self._on_each(rope_cos_sin_table(spec)) if spec.rotary_dims else None
        layers = []
        # One layer's reading overlaps another's copying, unless processes must agree on their types in order.
        with ThreadPoolExecutor(1 if self._group.cluster else _LAYERS_AT_ONCE) as pool:
            for layer in pool.map(self._layer, (f"layers.{index}" for index in range(spec.layers))):
                layers.append(layer)
                on_progress(len(layers) / spec.layers)
        shift = self._vector("embedding.bias")
        return Weights(embedding, shift, positions, turns, layers, self._norm("final_norm"), head)

    def _head_repeats_embedding(self) -> bool:
        tables = [self._tensors[f"{name}.weight"].transposed() for name in ("head", "embedding")]
        shares = [shard_slice(self._spec, "vocab", self._shards, shard) for shard in self._placement.own]
        return all(same_values(*(table[share] for table in tables)) for share in shares)

    def _layer(self, name: str) -> Layer:
        def branch(kind: str, inward: Sequence[str], weight: float = 1) -> Branch | None:
            if f"{name}.{kind}_out.weight" not in self._described:
                return None
            learnt = self._tensors.get(f"{name}.{kind}_scale.weight")
            gain = np.full(1, weight * (float(learnt.read()) if learnt else 1), np.float32)
            return Branch(
                self._norm(f"{name}.{kind}_norm"),
                self._linear(*(f"{name}.{part}" for part in inward)),
                self._linear(f"{name}.{kind}_out"),
                None if gain == 1 else self._on_each(gain),
            )

        mlp = branch("mlp", ["mlp_in"], 0.5 if self._spec.macaron else 1)
        assert mlp is not None
        return Layer(branch("macaron", ["macaron_in"], 0.5), branch("attention", ["query", "key", "value"]), mlp)

    def _norm(self, name: str) -> LayerNorm | None:
        gain, bias = self._vector(f"{name}.weight"), self._vector(f"{name}.bias")
        return None if gain is None or bias is None else LayerNorm(gain, bias)

    def _vector(self, name: str) -> Any:
        tensor = self._tensors.get(name)
        return self._on_each(tensor.read().astype(np.float32)) if tensor else None

    def _on_each(self, array: np.ndarray) -> Any:
        return self._placement.place(lambda _: array)

    def _linear(self, *names: str) -> Linear:
        storage, read = self._reader(names, biases=names)
        return self._placement.place(
            lambda shard: quantize_linear(read(shard), storage, self._kernels) if storage.group else read(shard)
        )

    def _table(self, name: str, biases: Sequence[str]) -> Embedding:
        storage, read = self._reader([name], biases)
        return self._placement.place(
            lambda shard: quantize_embedding(read(shard), self._kernels) if storage.group else Embedding(read(shard))
        )

    def _reader(self, names: Sequence[str], biases: Sequence[str]) -> tuple[Storage, Callable[[int], Linear]]:
        """How the named matrices are to be kept, and each shard's block of them, side by side in a floating type."""
        spec, shards, described = self._spec, self._shards, self._described[f"{names[0]}.weight"]
        input_axis, output_axis = described.axes
        inputs, each = shard_size(spec, input_axis, shards), shard_size(spec, output_axis, shards)
        outputs, matrices = len(names) * each, [self._tensors[f"{name}.weight"] for name in names]

        def pieces(shard: int) -> list[Piece]:
            share = shard_slice(spec, input_axis, shards, shard), shard_slice(spec, output_axis, shards, shard)
            return [
                ((row, index * each + column), values)
                for index, matrix in enumerate(matrices)
                for (row, column), values in matrix[share].pieces()
            ]

        def bias(shard: int) -> Any:
            joined = np.zeros(self._kernels.padded_outputs(outputs), np.float32)
            if shard and MESH_AXIS[input_axis]:  # the devices' results are summed, so only one adds the bias
                return joined
            for index, name in enumerate(biases):
                if tensor := self._tensors.get(f"{name}.bias"):
                    share = tensor[shard_slice(spec, output_axis, shards, shard)].read()
                    joined[index * each :][: len(share)] = share
            return joined

        read = {shard: pieces(shard) for shard in self._placement.own}
        asked = asked_storage(self._precision, described.axes)
        storage = asked or self._exact_storage([values for own in read.values() for _, values in own])
        count = sum(math.prod(matrix.shape) for matrix in matrices)
        self._sizes.append(Counter({storage.name: int(count * storage.bytes_per_weight)}))
        dtype = floating_type(matrix.dtype for matrix in matrices) if storage.group else storage.name

        def block(shard: int) -> Linear:
            own = (
                (corner, rounded(values, dtype, names[0]) if asked else as_exact_type(values, dtype))
                for corner, values in read[shard]
            )
            weight = self._kernels.lay_out(own, inputs, outputs, np.dtype(dtype), kept=not storage.group)
            return Linear(weight, bias(shard), outputs, STORAGES[dtype])

        return storage, block

    def _exact_storage(self, arrays: list[np.ndarray]) -> Storage:
        """Every process must take the same."""
        exact = set.intersection(*map(set, self._group.gather(sorted(exact_types(arrays)))))
        return STORAGES[min(exact, default="float32")]

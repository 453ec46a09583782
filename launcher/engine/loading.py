"""Reads the checkpoint onto the mesh, one matrix at a time. A process reads only its own devices' slices.

Each array of the result is the devices' own blocks stacked along its first axis. So one sharding describes
them all, whatever layout the kernels keep inside a block.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from launcher.checkpoints.tensor import Piece, Tensor, rounded, same_values
from launcher.engine.peers import Peers
from launcher.engine.precision import as_exact_type, column_peaks, exact_types, quantised
from launcher.mesh.axes import MESH_AXIS, MODEL, share_size, share_slice
from launcher.model.arrays import Branch, Layer, Linear, Norm, Weights
from launcher.model.kernels import Kernels
from launcher.model.transformer import rotary_table
from launcher.spec import ModelSpec

_LAYERS_AT_ONCE = 3


class WeightLoader:
    def __init__(
        self, spec: ModelSpec, tensors: Mapping[str, Tensor], precision: str, mesh: Mesh, kernels: Kernels, peers: Peers
    ) -> None:
        self._spec, self._tensors, self._precision = spec, tensors, precision
        self._mesh, self._kernels, self._peers = mesh, kernels, peers
        self._described, self._shards = spec.tensors(), mesh.shape[MODEL]
        self._own: dict[int, list[jax.Device]] = {}  # this process's devices, by their place on the model axis
        for (_, shard), device in np.ndenumerate(mesh.devices):
            if device.process_index == jax.process_index():
                self._own.setdefault(shard, []).append(device)
        self._sizes: list[tuple[str, int]] = []

    @property
    def bytes_by_type(self) -> Counter[str]:
        """Of one copy of the model."""
        return sum((Counter({dtype: count * np.dtype(dtype).itemsize}) for dtype, count in self._sizes), Counter())

    def load(self, on_progress: Callable[[float], None]) -> Weights:
        spec = self._spec
        # The tables go first: the largest tensors are mapped while little else is in memory.
        tied = spec.tied_head or all(self._peers.gather(self._head_repeats_embedding()))
        embedding = self._linear("embedding", biases=["head"] if tied else [])
        head = None if tied else self._linear("head")
        positions = None if spec.rotary_dims else self._linear("positions")
        turns = self._place(dict.fromkeys(self._own, rotary_table(spec))) if spec.rotary_dims else None
        layers = []
        # One layer's reading overlaps another's copying, unless processes must agree on their types in order.
        with ThreadPoolExecutor(1 if self._peers.cluster else _LAYERS_AT_ONCE) as pool:
            for layer in pool.map(self._layer, (f"layers.{index}" for index in range(spec.layers))):
                layers.append(layer)
                on_progress(len(layers) / spec.layers)
        shift = self._vector("embedding.shift")
        return Weights(embedding, shift, positions, turns, layers, self._norm("final_norm"), head)

    def _head_repeats_embedding(self) -> bool:
        tables = [self._tensors[f"{name}.weight"].transposed() for name in ("head", "embedding")]
        shares = [share_slice(self._spec, "vocab", self._shards, shard) for shard in self._own]
        return all(same_values(*(table[share] for table in tables)) for share in shares)

    def _layer(self, name: str) -> Layer:
        def branch(kind: str, inward: Sequence[str], weight: float = 1) -> Branch | None:
            if f"{name}.{kind}_out.weight" not in self._described:
                return None
            learnt = self._tensors.get(f"{name}.{kind}_gain.weight")
            gain = np.full(1, weight * (float(learnt.read()) if learnt else 1), np.float32)
            return Branch(
                self._norm(f"{name}.{kind}_norm"),
                self._linear(*(f"{name}.{part}" for part in inward)),
                self._linear(f"{name}.{kind}_out"),
                None if gain == 1 else self._place(dict.fromkeys(self._own, gain)),
            )

        mlp = branch("mlp", ["mlp_in"], 0.5 if self._spec.macaron else 1)
        assert mlp is not None
        return Layer(branch("macaron", ["macaron_in"], 0.5), branch("attention", ["query", "key", "value"]), mlp)

    def _norm(self, name: str) -> Norm | None:
        gain, bias = self._vector(f"{name}.weight"), self._vector(f"{name}.bias")
        return None if gain is None or bias is None else Norm(gain, bias)

    def _vector(self, name: str) -> jax.Array | None:
        tensor = self._tensors.get(name)
        return self._place(dict.fromkeys(self._own, tensor.read().astype(np.float32))) if tensor else None

    def _linear(self, *names: str, biases: Sequence[str] | None = None) -> Linear:
        """The named matrices side by side, with their own biases or those of `biases`."""
        spec, shards = self._spec, self._shards
        input_axis, output_axis = self._described[f"{names[0]}.weight"].axes
        inputs, each = share_size(spec, input_axis, shards), share_size(spec, output_axis, shards)
        outputs, matrices = len(names) * each, [self._tensors[f"{name}.weight"] for name in names]

        def pieces(shard: int) -> list[Piece]:
            share = share_slice(spec, input_axis, shards, shard), share_slice(spec, output_axis, shards, shard)
            return [
                ((row, index * each + column), values)
                for index, matrix in enumerate(matrices)
                for (row, column), values in matrix[share].pieces()
            ]

        def bias(shard: int) -> np.ndarray:
            joined = np.zeros(self._kernels.padded_outputs(outputs), np.float32)
            if shard and MESH_AXIS[input_axis]:  # the devices' results are summed, so only one adds the bias
                return joined
            for index, name in enumerate(names if biases is None else biases):
                if tensor := self._tensors.get(f"{name}.bias"):
                    share = tensor[share_slice(spec, output_axis, shards, shard)].read()
                    joined[index * each :][: len(share)] = share
            return joined

        read = {shard: pieces(shard) for shard in self._own}
        dtype, is_exact = self._type_for(names[0], [values for own in read.values() for _, values in own])
        self._sizes += [(dtype, math.prod(matrix.shape)) for matrix in matrices]
        scales = {shard: self._scales(own, outputs) for shard, own in read.items()} if dtype == "int8" else None

        def weight(shard: int) -> np.ndarray:
            def converted(column: int, values: np.ndarray) -> np.ndarray:
                if scales:
                    return quantised(values, scales[shard][column : column + values.shape[1]])
                return as_exact_type(values, dtype) if is_exact else rounded(values, dtype, names[0])

            own = ((corner, converted(corner[1], values)) for corner, values in read[shard])
            return self._kernels.lay_out(own, inputs, outputs, np.dtype(dtype))

        weights, biases_by_shard = ({shard: make(shard) for shard in self._own} for make in (weight, bias))
        return Linear(
            self._place(weights), self._place(biases_by_shard), outputs, self._place(scales) if scales else None
        )

    def _type_for(self, name: str, arrays: list[np.ndarray]) -> tuple[str, bool]:
        """And whether it holds them exactly. Every process must take the same."""
        is_spared = self._precision == "int8" and self._described[f"{name}.weight"].is_table
        if self._precision != "auto" and not is_spared:
            return self._precision, False
        exact = set.intersection(*map(set, self._peers.gather(sorted(exact_types(arrays)))))
        return ("float16", False) if is_spared and not exact else (min(exact, default="float32"), True)

    def _scales(self, pieces: list[Piece], outputs: int) -> np.ndarray:
        peaks = np.zeros(self._kernels.padded_outputs(outputs), np.float32)
        for (_, column), values in pieces:
            own = peaks[column : column + values.shape[1]]
            np.maximum(own, column_peaks(values), out=own)
        return peaks / np.float32(127)

    def _place(self, blocks: Mapping[int, np.ndarray]) -> jax.Array:
        """The copies along the data axis share one block on the host, and on the CPU its memory too."""
        placed = [
            jax.device_put(blocks[shard], device, may_alias=True) for shard, own in self._own.items() for device in own
        ]
        jax.block_until_ready(placed)  # or the host would run ahead, and hold every block that waits its turn
        shape = (self._shards * len(placed[0]), *placed[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(self._mesh, PartitionSpec(MODEL)), placed)

"""Reads the checkpoint onto the mesh, one tensor at a time.

Each array of the result is the devices' own blocks stacked along its first axis. So one sharding describes
them all, whatever layout the kernels keep inside a block.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import ml_dtypes
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from launcher.checkpoints.tensor import Tensor
from launcher.mesh.axes import MESH_AXIS, MODEL, share_size, share_slice
from launcher.model.arrays import Layer, Linear, Norm, Weights
from launcher.model.kernels import Kernels
from launcher.spec import ModelSpec

_CHUNK_ITEMS = 1 << 20


class WeightLoader:
    def __init__(
        self,
        spec: ModelSpec,
        tensors: Mapping[str, Tensor],
        mesh: Mesh,
        kernels: Kernels,
        on_progress: Callable[[float], None],
    ) -> None:
        self._spec, self._tensors, self._mesh, self._kernels = spec, tensors, mesh, kernels
        self._described, self._shards = spec.tensors(), mesh.shape[MODEL]
        self._on_progress = on_progress
        self.bytes_by_type: Counter[str] = Counter()

    def load(self) -> Weights:
        spec = self._spec
        # The tables go first: the largest tensors are mapped while little else is in memory.
        tied = spec.tied_head or self._head_repeats_embedding()
        embedding = self._linear("embedding", biases=["head"] if tied else [])
        head = None if tied else self._linear("head")
        positions = None if spec.rotary_dims else self._linear("positions")
        layers = []
        for index in range(spec.layers):
            self._on_progress((index + 1) / (spec.layers + 1))
            layers.append(self._layer(f"layers.{index}"))
        return Weights(embedding, positions, layers, self._norm("final_norm"), head)

    def _head_repeats_embedding(self) -> bool:
        head, embedding = (_chunks(self._tensors[f"{name}.weight"].read().T) for name in ("head", "embedding"))
        return all(map(np.array_equal, head, embedding))

    def _layer(self, name: str) -> Layer:
        return Layer(
            attention_norm=self._norm(f"{name}.attention_norm"),
            qkv=self._linear(f"{name}.query", f"{name}.key", f"{name}.value"),
            attention_out=self._linear(f"{name}.attention_out"),
            mlp_norm=None if self._spec.parallel_block else self._norm(f"{name}.mlp_norm"),
            mlp_in=self._linear(f"{name}.mlp_in"),
            mlp_out=self._linear(f"{name}.mlp_out"),
        )

    def _norm(self, name: str) -> Norm:
        gain, bias = (self._tensors[f"{name}.{leaf}"].read().astype(np.float32) for leaf in ("weight", "bias"))
        return Norm(self._place(lambda _: gain), self._place(lambda _: bias))

    def _linear(self, *names: str, biases: Sequence[str] | None = None) -> Linear:
        """The named matrices side by side, with their own biases or those of `biases`."""
        spec, shards = self._spec, self._shards
        input_axis, output_axis = self._described[f"{names[0]}.weight"].axes
        inputs, outputs = share_size(spec, input_axis, shards), share_size(spec, output_axis, shards)
        matrices = narrowed([self._tensors[f"{name}.weight"].read() for name in names])
        self.bytes_by_type[matrices[0].dtype.name] += sum(matrix.nbytes for matrix in matrices)

        def weight(shard: int) -> np.ndarray:
            share = share_slice(spec, input_axis, shards, shard), share_slice(spec, output_axis, shards, shard)
            return self._kernels.lay_out([matrix[share] for matrix in matrices], inputs, outputs)

        def bias(shard: int) -> np.ndarray:
            joined = np.zeros(self._kernels.padded_outputs(len(names) * outputs), np.float32)
            if shard and MESH_AXIS[input_axis]:  # the devices' results are summed, so only one adds the bias
                return joined
            for index, name in enumerate(names if biases is None else biases):
                if tensor := self._tensors.get(f"{name}.bias"):
                    share = tensor.read()[share_slice(spec, output_axis, shards, shard)]
                    joined[index * outputs :][: len(share)] = share
            return joined

        return Linear(self._place(weight), self._place(bias), len(names) * outputs)

    def _place(self, make_block: Callable[[int], np.ndarray]) -> jax.Array:
        """The copies along the data axis share one block on the host, and on the CPU its memory too."""
        blocks = []
        for shard in range(self._shards):
            block = make_block(shard)
            blocks += [jax.device_put(block, device, may_alias=True) for device in self._mesh.devices[:, shard]]
        shape = (self._shards * len(block), *block.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(self._mesh, PartitionSpec(MODEL)), blocks)


def narrowed(matrices: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """The same values in the narrowest type that holds every one exactly."""
    if all(matrix.dtype == matrices[0].dtype and matrix.itemsize == 2 for matrix in matrices):
        return matrices
    matrices = [matrix.astype(np.float32, copy=False) for matrix in matrices]

    def every_chunk(holds: Callable[[np.ndarray], bool]) -> bool:
        return all(all(map(holds, _chunks(_in_memory_order(matrix)))) for matrix in matrices)

    if every_chunk(lambda chunk: not np.bitwise_or.reduce(chunk.view(np.uint32), axis=None) & 0xFFFF):
        return [matrix[..., None].view(ml_dtypes.bfloat16)[..., 1] for matrix in matrices]  # the high halves
    with np.errstate(over="ignore"):
        if every_chunk(lambda chunk: np.array_equal(chunk.astype(np.float16), chunk)):
            return [matrix.astype(np.float16) for matrix in matrices]
    return matrices


def _in_memory_order(matrix: np.ndarray) -> np.ndarray:
    return matrix.T if matrix.strides[0] < matrix.strides[1] else matrix


def _chunks(matrix: np.ndarray) -> Iterator[np.ndarray]:
    """One row first, since most checks fail at once."""
    yield matrix[:1]
    rows = max(1, _CHUNK_ITEMS // matrix.shape[1])
    yield from (matrix[start : start + rows] for start in range(1, len(matrix), rows))

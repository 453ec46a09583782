"""Reads matrices into each device's block, in the type that they will be kept in."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from launcher.checkpoints.computed import row_runs
from launcher.checkpoints.tensor import Piece, Tensor, rounded
from launcher.loader.placement import Placement
from launcher.loader.precision import as_exact_type, exact_types, floating_type
from launcher.loader.quantization import quantize_embedding, quantize_linear
from launcher.mesh.axes import MESH_AXIS, shard_size, shard_slice
from launcher.model.kernels import Kernels
from launcher.model.weights import Embedding, Linear
from launcher.runtime.process_group import ProcessGroup
from launcher.spec import Axis, ModelSpec, TensorSpec
from launcher.storage import STORAGES, Storage, asked_storage


@dataclass(frozen=True)
class MatrixLoader:
    """Loads one `Linear` or `Embedding` at a time. A process reads only its own devices' shards."""

    spec: ModelSpec
    tensors: Mapping[str, Tensor]
    precision: str
    placement: Placement
    kernels: Kernels
    group: ProcessGroup
    sizes: list[Counter[str]] = field(default_factory=list)  # of each matrix so far, in bytes by type

    def linear(self, *names: str) -> Linear:
        """The named matrices side by side, with their biases."""
        storage, read_block = self._reader(names, biases=names)
        if not storage.group:
            return self.placement.place(read_block)
        return self.placement.place(lambda shard: quantize_linear(read_block(shard), storage, self.kernels))

    def embedding(self, name: str, biases: Sequence[str] = ()) -> Embedding:
        storage, read_block = self._reader([name], biases)
        if not storage.group:
            return self.placement.place(lambda shard: Embedding(read_block(shard)))
        return self.placement.place(lambda shard: quantize_embedding(read_block(shard), self.kernels))

    @cached_property
    def _described(self) -> dict[str, TensorSpec]:
        return self.spec.tensors()

    def _reader(self, names: Sequence[str], biases: Sequence[str]) -> tuple[Storage, Callable[[int], Linear]]:
        """How the named matrices are to be kept, and a function from a shard to its block, in a floating type."""
        matrices = [self.tensors[f"{name}.weight"] for name in names]
        input_axis = self._axes(names[0])[0]
        inputs = shard_size(self.spec, input_axis, self.placement.shards)
        outputs = sum(map(self._columns, names))
        pieces = {shard: self._read_pieces(names, shard) for shard in self.placement.own}

        asked = asked_storage(self.precision, self._axes(names[0]))
        storage = asked or self._exact_storage(_look_ahead(pieces))
        count = sum(math.prod(matrix.shape) for matrix in matrices)
        self.sizes.append(Counter({storage.name: int(count * storage.bytes_per_weight)}))
        dtype = floating_type(matrix.dtype for matrix in matrices) if storage.group else storage.name

        def converted(values: np.ndarray) -> np.ndarray:
            return rounded(values, dtype, names[0]) if asked else as_exact_type(values, dtype)

        def read_block(shard: int) -> Linear:
            own = ((corner, converted(values)) for corner, values in _cut_for(dtype, pieces[shard]))
            weight = self.kernels.pack(own, inputs, outputs, np.dtype(dtype), kept=not storage.group)
            # Where the devices' results are summed, only one adds the bias.
            has_bias = shard == 0 or MESH_AXIS[input_axis] is None
            bias = self._read_bias(biases if has_bias else (), shard, outputs)
            return Linear(weight, bias, outputs, STORAGES[dtype])

        return storage, read_block

    def _read_pieces(self, names: Sequence[str], shard: int) -> Iterator[Piece]:
        """A shard's part of the matrices, each piece with its place in their block."""
        streams = []
        first_column = 0
        for name in names:
            box = tuple(self._slice(axis, shard) for axis in self._axes(name))
            streams.append(_shifted(self.tensors[f"{name}.weight"][box].stream(), first_column))
            first_column += self._columns(name)
        return chain(*streams)

    def _read_bias(self, names: Sequence[str], shard: int, outputs: int) -> Any:
        """A shard's part of the biases, side by side. One that the model lacks is zeros."""
        joined = np.zeros(self.kernels.padded_outputs(outputs), np.float32)
        first_column = 0
        for name in names:
            if f"{name}.bias" in self._described:
                (axis,) = self._described[f"{name}.bias"].axes
                values = self.tensors[f"{name}.bias"][self._slice(axis, shard)].read()
                joined[first_column : first_column + len(values)] = values
            if f"{name}.weight" in self._described:  # a tied head has only a bias
                first_column += self._columns(name)
        return joined

    def _exact_storage(self, arrays: list[np.ndarray]) -> Storage:
        """The narrowest storage that holds the arrays of every process exactly, since all must take the same."""
        each_process = self.group.gather(sorted(exact_types(arrays)))
        exact = set.intersection(*map(set, each_process))
        return STORAGES[min(exact, default="float32")]

    def _axes(self, name: str) -> tuple[Axis, ...]:
        return self._described[f"{name}.weight"].axes

    def _columns(self, name: str) -> int:
        """The outputs of a matrix on each device."""
        return shard_size(self.spec, self._axes(name)[1], self.placement.shards)

    def _slice(self, axis: Axis, shard: int) -> slice:
        return shard_slice(self.spec, axis, self.placement.shards, shard)


def _shifted(pieces: Iterable[Piece], columns: int) -> Iterator[Piece]:
    for (row, column), values in pieces:
        yield (row, column + columns), values


def _look_ahead(pieces: dict[int, Iterator[Piece]]) -> list[np.ndarray]:
    """The arrays that decide the narrowest exact type, whose pieces are put back.

    It stops at one that plainly needs float32, so the rest of a computed matrix need never be in memory at once.
    """
    arrays = []
    for shard, own in pieces.items():
        taken = []
        for corner, values in own:
            taken.append((corner, values))
            if not exact_types([values[:1]]):
                break
        pieces[shard] = chain(taken, own)
        arrays += [values for _, values in taken]
    return arrays


def _cut_for(dtype: str, pieces: Iterable[Piece]) -> Iterator[Piece]:
    """The pieces, with those of another type cut so small that their converted copies stay in cache."""
    for (row, column), values in pieces:
        if values.dtype.name == dtype:
            yield (row, column), values
        elif values.strides[0] >= values.strides[1]:
            yield from (((row + run.start, column), values[run]) for run in row_runs(*values.shape))
        else:
            yield from (((row, column + run.start), values[:, run]) for run in row_runs(*values.T.shape))

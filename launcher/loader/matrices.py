"""Reads matrices into each device's block, in the type that they will be kept in."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from launcher.checkpoints.computed import row_runs
from launcher.checkpoints.keeping import keeping_reads
from launcher.checkpoints.tensor import Piece, Tensor, rounded
from launcher.loader.calibrated import CalibratedRounding
from launcher.loader.pipeline import Pipeline
from launcher.loader.placement import Placement, Tree
from launcher.loader.precision import as_exact_type, best_type, exact_types, floating_type
from launcher.loader.quantization import quantize_embedding, quantize_linear
from launcher.loader.statistics import InputStatistics
from launcher.mesh.axes import MESH_AXIS, shard_size, shard_slice
from launcher.model.kernels import Kernels
from launcher.model.weights import Embedding, Linear
from launcher.runtime.process_group import ProcessGroup
from launcher.spec import Axis, ModelSpec, TensorSpec
from launcher.storage import STORAGES, Storage, asked_storage
from launcher.util.copying import join_pieces
from launcher.util.threads import map_in_threads

Statistics = Mapping[tuple[str, int], InputStatistics]  # by a matrix's first name and its shard


@dataclass(frozen=True)
class _Stored:
    """This process's part of some matrices, as the checkpoint has it."""

    pieces: dict[int, Iterator[Piece]]  # by shard
    biases: dict[int, np.ndarray]  # likewise
    exact_types: set[str]  # of 16 bits; not sought where the precision names a storage


@dataclass(frozen=True)
class MatrixLoader:
    """Starts each `Linear` or `Embedding` through the pipeline. A process reads only its own devices' shards."""

    spec: ModelSpec
    tensors: Mapping[str, Tensor]
    precision: str
    placement: Placement
    kernels: Kernels
    group: ProcessGroup
    pipeline: Pipeline
    statistics: Statistics  # of the inputs of the matrices that are rounded by them
    started: dict[str, Future[Any]] = field(default_factory=dict)  # each matrix so far, by its first name
    sizes: list[Counter[str]] = field(default_factory=list)  # of each matrix so far, in bytes by type

    def linear(self, *names: str) -> Future[Linear]:
        """The named matrices side by side, with their biases."""

        def finish(block: Linear, storage: Storage, statistics: InputStatistics | None) -> Linear:
            if statistics:
                return CalibratedRounding(block, statistics, self.kernels).linear(storage)
            return quantize_linear(block, storage, self.kernels) if storage.group else block

        return self._submit(names, names, finish)

    def embedding(self, name: str, biases: Sequence[str] = ()) -> Future[Embedding]:
        def finish(block: Linear, storage: Storage, statistics: InputStatistics | None) -> Embedding:
            if statistics:
                return CalibratedRounding(block, statistics, self.kernels).head(self.precision)
            return quantize_embedding(block, self.kernels) if storage.group else Embedding(block)

        return self._submit([name], biases, finish)

    @cached_property
    def _described(self) -> dict[str, TensorSpec]:
        return self.spec.tensors()

    def _submit(
        self,
        names: Sequence[str],
        biases: Sequence[str],
        finish: Callable[[Linear, Storage, InputStatistics | None], Tree],
    ) -> Future[Tree]:
        """The named matrices on the mesh. `finish` takes a shard's block, in a floating type, to its final form."""
        asked = asked_storage(self.precision, self._axes(names[0]))
        count = sum(math.prod(self.tensors[f"{name}.weight"].shape) for name in names)

        def read() -> _Stored:
            with keeping_reads():  # one shard's part often comes with the others'
                pieces = {shard: self._read_pieces(names, shard) for shard in self.placement.own}
                own_biases = {shard: self._read_bias(names, biases, shard) for shard in self.placement.own}
            exact = set() if asked else exact_types(_look_ahead(pieces), self.kernels.native_types)
            return _Stored(pieces, own_biases, exact)

        def agree(stored: _Stored) -> Storage:
            storage = asked or self._exact_storage(stored.exact_types)
            self.sizes.append(Counter({storage.name: int(count * storage.bytes_per_weight)}))
            return storage

        def place(stored: _Stored, storage: Storage) -> Tree:
            def make(shard: int) -> Tree:
                statistics = self.statistics.get((names[0], shard))
                block = self._block(names, stored.pieces[shard], stored.biases[shard], storage, bool(statistics))
                return finish(block, storage, statistics)

            return self.placement.place(make)

        self.started[names[0]] = self.pipeline.submit(count, read, agree, place)
        return self.started[names[0]]

    def _block(
        self, names: Sequence[str], pieces: Iterable[Piece], bias: Any, storage: Storage, is_plain: bool
    ) -> Linear:
        """A shard's block, as a plain array or in the kernels' layout.

        It is in the storage's type, or for integers in the checkpoint's.
        """
        axes = self._axes(names[0])
        inputs = shard_size(self.spec, axes[0], self.placement.shards)
        outputs = sum(map(self._columns, names))
        stored_type = floating_type(self.tensors[f"{name}.weight"].dtype for name in names)
        dtype = stored_type if storage.group else storage.name
        is_rounded = asked_storage(self.precision, axes) is not None

        def converted(piece: Piece) -> Piece:
            corner, values = piece
            return corner, rounded(values, dtype, names[0]) if is_rounded else as_exact_type(values, dtype)

        threads = self.kernels.loading_threads
        # Threads need small pieces to share, even where there is nothing to convert.
        cut = _cut(pieces, whole_type=dtype if threads == 1 else None)
        own = map_in_threads(converted, cut, threads)
        if is_plain:
            weight = join_pieces(own, (inputs, outputs), np.dtype(dtype), threads)
        else:
            weight = self.kernels.pack(own, inputs, outputs, np.dtype(dtype), kept=not storage.group)
        return Linear(weight, bias, inputs, outputs, STORAGES[dtype])

    def _read_pieces(self, names: Sequence[str], shard: int) -> Iterator[Piece]:
        """A shard's part of the matrices, each piece with its place in their block."""
        streams = []
        first_column = 0
        for name in names:
            box = tuple(self._slice(axis, shard) for axis in self._axes(name))
            streams.append(_shifted(self.tensors[f"{name}.weight"][box].stream(), first_column))
            first_column += self._columns(name)
        return chain(*streams)

    def _read_bias(self, matrices: Sequence[str], names: Sequence[str], shard: int) -> np.ndarray:
        """A shard's part of the biases, side by side. One that the model lacks is zeros."""
        outputs = sum(map(self._columns, matrices))
        joined = np.zeros(self.kernels.padded_outputs(outputs), np.float32)
        inputs_axis = self._axes(matrices[0])[0]
        if shard > 0 and MESH_AXIS[inputs_axis] is not None:
            return joined  # the devices' results are summed, so only one adds the bias
        first_column = 0
        for name in names:
            if f"{name}.bias" in self._described:
                (axis,) = self._described[f"{name}.bias"].axes
                values = self.tensors[f"{name}.bias"][self._slice(axis, shard)].read()
                joined[first_column : first_column + len(values)] = values
            if f"{name}.weight" in self._described:  # a tied head has only a bias
                first_column += self._columns(name)
        return joined

    def _exact_storage(self, own_types: set[str]) -> Storage:
        """The best storage that is exact for every process, since all must take the same."""
        each_process = self.group.gather(sorted(own_types))
        exact = set.intersection(*map(set, each_process))
        return STORAGES[best_type(exact, self.kernels.native_types)]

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


def _cut(pieces: Iterable[Piece], whole_type: str | None) -> Iterator[Piece]:
    """The pieces, with all but those of `whole_type` cut so small that their converted copies stay in cache."""
    for (row, column), values in pieces:
        if values.dtype.name == whole_type:
            yield (row, column), values
        elif values.strides[0] >= values.strides[1]:
            yield from (((row + run.start, column), values[run]) for run in row_runs(*values.shape))
        else:
            yield from (((row, column + run.start), values[:, run]) for run in row_runs(*values.T.shape))

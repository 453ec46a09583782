"""Matrices that are computed from stored ones as they are read, in float32 and a run of rows at a time."""

import weakref
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from launcher.checkpoints.tensor import Box, Piece, Tensor, sliceable

_RUN_ITEMS = 1 << 18  # which stay in cache from one step to the next
_TILE_COLUMNS = 256  # of a product. BLAS starts no threads for one so small, and they would spin against the loader's.


def row_runs(rows: int, columns: int) -> Iterator[slice]:
    """A matrix's rows, in runs that fit in cache."""
    step = max(1, _RUN_ITEMS // columns)
    for start in range(0, rows, step):
        yield slice(start, min(start + step, rows))


def result_of(source: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Room for values computed from `source`, which lives as long as they do.

    A block of columns is a view of a whole matrix. While the view lives, the next block is not read again.
    """
    result = np.empty(shape, np.float32)
    weakref.finalize(result, lambda _: None, source)
    return result


def plus_column(matrix: Tensor, column: Tensor) -> Tensor:
    """A matrix with a vector added to each of its columns."""

    def read(box: Box) -> np.ndarray:
        rows, _ = box
        return matrix[box].read().astype(np.float32) + column[rows].read().astype(np.float32)[:, None]

    return sliceable(matrix.file, matrix.shape, np.float32, read)


def plus_product(matrix: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    """`matrix + scale * left @ right`. A part of it reads only that part of the matrix."""

    def fetch(box: Box) -> list[Piece]:
        rows, columns = box
        with np.errstate(all="ignore"):
            own_left = left[rows].read().astype(np.float32) * np.float32(scale)
        own_right = right[:, columns].read().astype(np.float32)
        pieces: list[Piece] = []
        for (row, column), values in matrix.fetch(box):
            height, width = values.shape
            total = _sum(values, own_left[row : row + height], own_right[:, column : column + width])
            pieces.append(((row, column), total))
        return pieces

    return replace(matrix, dtype=np.dtype(np.float32), fetch=fetch)


def _sum(values: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`values + left @ right`, in the memory order of `values`."""
    if values.strides[0] < values.strides[1]:
        return _sum(values.T, right.T, left.T).T
    height, width = values.shape
    padded = np.pad(right, ((0, 0), (0, -width % _TILE_COLUMNS)))
    right_tiles = np.ascontiguousarray(_tiles(padded))
    runs = list(row_runs(height, width))
    scratch = np.empty((runs[0].stop, padded.shape[1]), np.float32)
    total = result_of(values, values.shape)
    with np.errstate(all="ignore"):  # a weight that is not finite stops the run at its logits
        for run in runs:
            product = scratch[: run.stop - run.start]
            np.matmul(left[run], right_tiles, out=_tiles(product))
            total[run] = values[run]
            total[run] += product[:, :width]
    return total


def _tiles(matrix: np.ndarray) -> np.ndarray:
    """A view of a matrix as [tiles, rows, columns of a tile]."""
    return matrix.reshape(len(matrix), -1, _TILE_COLUMNS).swapaxes(0, 1)


def with_row_norms(matrix: Tensor, norms: Tensor) -> Tensor:
    """A matrix with each row scaled to the given length. Any part of a row needs the whole row read once."""

    @cache
    def factors(start: int, stop: int) -> np.ndarray:
        lengths = [_row_lengths(chunk.read()) for chunk in matrix[start:stop].chunks()]
        factors: np.ndarray = norms[start:stop].read().astype(np.float32) / np.concatenate(lengths)
        return factors

    def read(box: Box) -> np.ndarray:
        rows, _ = box
        with np.errstate(all="ignore"):
            scaled: np.ndarray = matrix[box].read() * factors(rows.start, rows.stop)[:, None]
        return scaled

    return sliceable(matrix.file, matrix.shape, np.float32, read, quantized_bits=matrix.quantized_bits)


def _row_lengths(values: np.ndarray) -> np.ndarray:
    squares = np.einsum("ij,ij->i", values, values, dtype=np.float64)
    lengths: np.ndarray = np.sqrt(squares).astype(np.float32)
    return lengths

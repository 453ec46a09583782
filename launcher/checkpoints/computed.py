"""Matrices that are computed from stored ones as they are read, in float32 and a run of rows at a time."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from launcher.checkpoints.tensor import Box, Piece, Tensor, sliceable

_RUN_ITEMS = 1 << 18  # which stay in cache from one step to the next
_TILE_COLUMNS = 256
_TILE_PRODUCTS = 1 << 18  # OpenBLAS starts no threads for so few, and its threads would spin against the loader's


def row_runs(rows: int, columns: int) -> Iterator[slice]:
    """A matrix's rows, in runs that fit in cache."""
    step = max(1, _RUN_ITEMS // columns)
    for start in range(0, rows, step):
        yield slice(start, min(start + step, rows))


def in_runs(source: np.ndarray, shape: tuple[int, ...], fill: Callable[[slice, np.ndarray], object]) -> Iterator[Piece]:
    """A float32 matrix that is computed from `source`, as pieces. `fill` gets some rows, and an array to put them in.

    A reader that drops each piece before it takes the next needs no fresh memory, which costs more than the sums do.
    """
    height, width = shape
    for rows in row_runs(height, width):
        piece = np.empty((rows.stop - rows.start, width), np.float32)
        # A block of columns is a view of a whole matrix. While the view lives, the next block is not read again.
        weakref.finalize(piece, lambda _: None, source)
        with np.errstate(all="ignore"):  # a weight that is not finite stops the run at its logits
            fill(rows, piece)
        yield (rows.start, 0), piece


def plus_column(matrix: Tensor, column: Tensor) -> Tensor:
    """A matrix with a vector added to each of its columns."""

    def read(box: Box) -> np.ndarray:
        rows, _ = box
        return matrix[box].read().astype(np.float32) + column[rows].read().astype(np.float32)[:, None]

    return sliceable(matrix.file, matrix.shape, np.float32, read)


def plus_product(matrix: Tensor, left: Tensor, right: Tensor, scale: float) -> Tensor:
    """`matrix + scale * left @ right`. A part of it reads only that part of the matrix."""

    def fetch(box: Box) -> Iterable[Piece]:
        rows, columns = box
        with np.errstate(all="ignore"):
            own_left = left[rows].read().astype(np.float32) * np.float32(scale)
        own_right = right[:, columns].read().astype(np.float32)
        return _sums(matrix.fetch(box), own_left, own_right)

    return replace(matrix, dtype=np.dtype(np.float32), fetch=fetch)


def _sums(pieces: Iterable[Piece], left: np.ndarray, right: np.ndarray) -> Iterator[Piece]:
    """Each piece plus its part of `left @ right`, in the piece's own memory order."""
    for (row, column), values in pieces:
        height, width = values.shape
        own_left = left[row : row + height]
        own_right = right[:, column : column + width]
        if values.strides[0] >= values.strides[1]:
            for (start, _), total in _sum(values, own_left, own_right):
                yield (row + start, column), total
        else:
            for (start, _), total in _sum(values.T, own_right.T, own_left.T):
                yield (row, column + start), total.T


def _sum(values: np.ndarray, left: np.ndarray, right: np.ndarray) -> Iterator[Piece]:
    """`values + left @ right`."""
    tiled = values.shape[1] // _TILE_COLUMNS * _TILE_COLUMNS
    tile_rows = max(1, _TILE_PRODUCTS // _TILE_COLUMNS // len(right))
    right_tiles = np.ascontiguousarray(_tiles(right[:, :tiled]))

    def fill(rows: slice, total: np.ndarray) -> None:
        own_left = left[rows]
        for start in range(0, len(total), tile_rows):
            tile = slice(start, start + tile_rows)
            np.matmul(own_left[tile], right_tiles, out=_tiles(total[tile, :tiled]))
            np.matmul(own_left[tile], right[:, tiled:], out=total[tile, tiled:])
        total += values[rows].astype(np.float32, copy=False)

    return in_runs(values, values.shape, fill)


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

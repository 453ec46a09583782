"""Blockwise quantisation: each value is a table's entry times the scale of its block. Blocks run across rows."""

from collections.abc import Iterable

import numpy as np

from launcher.checkpoints.computed import in_runs
from launcher.checkpoints.tensor import Box, Piece, Tensor
from launcher.util.sizes import ceil_div


def blockwise(codes: Tensor, table: Tensor, scales: Tensor, block: int, shape: tuple[int, ...]) -> Tensor:
    """A matrix from its codes in row-major order. A table of 16 entries means two codes a byte, the high half first."""
    width = shape[1]
    codes_per_byte = 2 if table.shape == (16,) else 1
    codes_per_row = codes[:1].nbytes * codes_per_byte  # of the stored tensor, whose rows need not be the matrix's

    def fetch(box: Box) -> Iterable[Piece]:
        rows, columns = box
        first_stored_row = rows.start * width // codes_per_row
        stored = codes[first_stored_row : ceil_div(rows.stop * width, codes_per_row)].read()
        content = np.ascontiguousarray(stored).reshape(-1).view(np.uint8)
        first_code = first_stored_row * codes_per_row
        by_byte = _values_by_byte(table.read().astype(np.float32))
        own_scales = scales.read().astype(np.float32)

        def fill(run: slice, result: np.ndarray) -> None:
            start = (rows.start + run.start) * width
            stop = (rows.start + run.stop) * width
            entries = _looked_up(content, by_byte, start - first_code, stop - first_code).reshape(-1, width)
            factors = repeated(own_scales, block, start, stop).reshape(-1, width)
            np.multiply(entries[:, columns], factors[:, columns], out=result)

        return in_runs(stored, (rows.stop - rows.start, columns.stop - columns.start), fill)

    return Tensor(codes.file, shape, np.dtype(np.float32), fetch, quantized_bits=8 // codes_per_byte)


def repeated(scales: np.ndarray, block: int, start: int, stop: int) -> np.ndarray:
    """The scale of each value from `start` to `stop`."""
    own = scales[start // block : ceil_div(stop, block)]
    skipped = start % block
    return np.repeat(own, block)[skipped : skipped + stop - start]


def _values_by_byte(table: np.ndarray) -> np.ndarray:
    """What each byte stands for: [256, codes in a byte]."""
    if len(table) == 256:
        return table[:, None]
    every_byte = np.arange(256)
    return np.stack([table[every_byte >> 4], table[every_byte & 15]], axis=1)


def _looked_up(content: np.ndarray, by_byte: np.ndarray, start: int, stop: int) -> np.ndarray:
    """The table's entries for the codes from `start` to `stop`."""
    codes_per_byte = by_byte.shape[1]
    own = content[start // codes_per_byte : ceil_div(stop, codes_per_byte)]
    skipped = start % codes_per_byte
    return by_byte.take(own, axis=0).reshape(-1)[skipped : skipped + stop - start]

"""Lengthens a saved sequence of llama.cpp's, in the layout of the version that `install` names."""

import io
import struct

_HEADER = struct.Struct("<IiII")  # a magic number, the sequence, the streams and the cells
_CELL = struct.Struct("<iIi")  # the position, the number of sequences and the one sequence
_CACHE = struct.Struct("<4I")  # whether values are transposed, the layers, and two sizes of rotation
_ROWS = struct.Struct("<iQ")  # the type, and the bytes in a cell's row


def lengthened(state: bytes, length: int) -> bytes:
    """The state of a sequence of `length` positions, in which this one's keys and values repeat."""
    source = io.BytesIO(state)
    magic, sequence, streams, cells = _HEADER.unpack(source.read(_HEADER.size))
    source.read(cells * _CELL.size)
    cache = source.read(_CACHE.size)
    is_transposed, layers, _, _ = _CACHE.unpack(cache)
    if streams != 1 or is_transposed:
        raise ValueError("llama.cpp's saved sequence has another layout than the one expected")
    parts = [_HEADER.pack(magic, sequence, streams, length)]
    parts += [_CELL.pack(position, 1, sequence) for position in range(length)]
    parts.append(cache)
    repeats, rest = divmod(length, cells)
    for _ in range(2 * layers):  # every layer's keys, and then every layer's values
        description = source.read(_ROWS.size)
        _, row_bytes = _ROWS.unpack(description)
        rows = source.read(cells * row_bytes)
        parts += [description, *[rows] * repeats, rows[: rest * row_bytes]]
    return b"".join(parts)

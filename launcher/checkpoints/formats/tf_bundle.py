"""TensorFlow's bundle, which Mesh TensorFlow and OpenAI's GPT-2 both use: an index, and data files of raw tensors.

The index is a LevelDB table whose values are protocol buffers.
"""

import functools
import io
import math
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import google_crc32c
import ml_dtypes
import numpy as np

from launcher.checkpoints.formats.damage import require, require_counts
from launcher.checkpoints.remote import AnyPath, size_of
from launcher.checkpoints.tensor import Box, Piece, Tensor, file_bytes, mapped_tensor
from launcher.errors import InputError

SUFFIX = ".index"
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES, _MOST_INDEX_BYTES, _LONGEST_NAME = 48, 16 << 20, 1024
_DTYPES = {1: np.float32, 2: np.float64, 3: np.int32, 9: np.int64, 14: ml_dtypes.bfloat16, 19: np.float16}
_DTYPE, _SHAPE, _FILE, _OFFSET, _SIZE, _CHECKSUM, _SLICES = range(1, 8)


def is_index(file: AnyPath) -> bool:
    with file.open("rb") as opened:
        opened.seek(max(0, size_of(file) - len(_MAGIC)))
        return opened.read() == _MAGIC


def read_headers(index: AnyPath) -> dict[str, Tensor]:
    require(size_of(index) <= _MOST_INDEX_BYTES, f"it is over {_MOST_INDEX_BYTES:,} bytes")
    with index.open("rb") as opened:
        table = opened.read()
    require(table.endswith(_MAGIC), "it lacks its footer")
    footer = io.BytesIO(table[-_FOOTER_BYTES:])
    _handle(footer)  # of the metaindex, which is empty
    handles = [_handle(io.BytesIO(value)) for _, value in _block(table, *_handle(footer))]
    require(sum(size for _, size in handles) <= len(table), "its blocks overlap")
    entries = {key.decode(): dict(_fields(value)) for handle in handles for key, value in _block(table, *handle)}
    count = entries.pop("")[1]

    @functools.cache
    def data_file(number: int) -> tuple[AnyPath, int]:
        file = index.parent / f"{index.name.removesuffix(SUFFIX)}.data-{number:05}-of-{count:05}"
        if not file.is_file():
            raise FileNotFoundError(2, "missing", str(file))
        return file, size_of(file)

    return {name: _tensor(name, entry, *data_file(entry.get(_FILE, 0))) for name, entry in entries.items()}


def _tensor(name: str, entry: dict[int, Any], file: AnyPath, file_size: int) -> Tensor:
    shape = [dict(_fields(dimension)).get(1, 0) for field, dimension in _fields(entry.get(_SHAPE, b"")) if field == 2]
    start, size, dtype = entry.get(_OFFSET, 0), entry.get(_SIZE, 0), _DTYPES.get(entry.get(_DTYPE, 0))
    require_counts(start, size, *shape)
    if _SLICES in entry:
        raise InputError(f"{name} in {file} is saved in slices, which launch does not read. Save it whole.")
    if start + size > file_size:
        raise InputError(f"{file} is cut short: it ends before {name} does. Copy or download it again.")
    require(dtype is None or size == math.prod(shape) * np.dtype(dtype).itemsize, "a tensor's size is wrong")
    plain, verified = mapped_tensor(file, start, shape, dtype or np.uint8), False
    verifying = threading.Lock()  # or each thread that wants a part would read the whole

    def fetch(box: Box) -> list[Piece]:
        nonlocal verified
        with verifying:
            content = None if verified else file_bytes(file, start, start + size)
            if content is not None and _masked_checksum(content) != entry.get(_CHECKSUM, 0):
                raise InputError(f"{name} in {file} fails its checksum: it is damaged. Copy or download it again.")
            verified = True
        if content is None:
            return plain.fetch(box)
        return [((0,) * len(box), np.asarray(content.view(plain.dtype).reshape(shape)[box]))]

    return replace(plain, fetch=fetch)


def _masked_checksum(content: Any) -> int:
    checksum: int = google_crc32c.value(content)
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _block(table: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Its keys and values. After it come a compression code and a checksum; it ends with restart offsets."""
    block, trailer = table[offset : offset + size + 1], table[offset + size + 1 : offset + size + 5]
    require(len(trailer) == 4 and _masked_checksum(block) == int.from_bytes(trailer, "little"), "a checksum is wrong")
    require(block[-1] == 0, "it is compressed")
    end = size - 4 - 4 * int.from_bytes(block[-5:-1], "little")
    stream, key = io.BytesIO(block), b""
    while stream.tell() < end:
        shared, fresh, length = (_varint(stream) for _ in range(3))
        key = key[:shared] + stream.read(fresh)
        require(len(key) <= _LONGEST_NAME, "a name is too long")
        yield key, stream.read(length)


def _handle(stream: io.BytesIO) -> tuple[int, int]:
    return _varint(stream), _varint(stream)


def _varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number has no end")


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """A protocol buffer's fields. Those that are zero are absent."""
    stream = io.BytesIO(message)
    while stream.tell() < len(message):
        field, kind = divmod(_varint(stream), 8)
        if kind == 0:
            yield field, _varint(stream)
        elif kind == 2:
            yield field, stream.read(_varint(stream))
        else:
            yield field, int.from_bytes(stream.read({1: 8, 5: 4}[kind]), "little")

"""TensorFlow's bundle, which Mesh TensorFlow and OpenAI's GPT-2 both use: an index, and data files of raw tensors.

The index is a LevelDB table whose values are protocol buffers.
"""

import io
import math
from collections.abc import Iterator
from typing import Any

import google_crc32c
import ml_dtypes
import numpy as np

from launcher.checkpoints.checksum import Checksum
from launcher.checkpoints.extent import stored_tensor
from launcher.checkpoints.formats.base import FileFormat
from launcher.checkpoints.formats.damage import require, require_counts
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles
from launcher.checkpoints.tensor import Tensor
from launcher.errors import InputError

SUFFIX = ".index"
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_MOST_INDEX_BYTES = 16 << 20
_LONGEST_NAME = 1024
_DTYPES = {1: np.float32, 2: np.float64, 3: np.int32, 9: np.int64, 14: ml_dtypes.bfloat16, 19: np.float16}
_DTYPE, _SHAPE, _FILE, _OFFSET, _SIZE, _CHECKSUM, _SLICES = range(1, 8)  # the fields of BundleEntryProto


def recognises(file: PinnedFile, _start: bytes) -> bool:
    """An index is told by its footer. Its suffix counts too, so that one which is cut short is reported as such."""
    if file.path.name.endswith(SUFFIX):
        return True
    with file.open() as opened:
        opened.seek(max(0, file.size - len(_MAGIC)))
        return opened.read() == _MAGIC


def read_headers(index: PinnedFile, files: PinnedFiles) -> dict[str, Tensor]:
    require(index.size <= _MOST_INDEX_BYTES, f"it is over {_MOST_INDEX_BYTES:,} bytes")
    table = index.read(0, index.size).tobytes()
    require(table.endswith(_MAGIC), "it lacks its footer")
    footer = io.BytesIO(table[-_FOOTER_BYTES:])
    _handle(footer)  # of the metaindex, which is empty
    handles = [_handle(io.BytesIO(value)) for _, value in _block(table, *_handle(footer))]
    require(sum(size for _, size in handles) <= len(table), "its blocks overlap")
    entries = {}
    for handle in handles:
        for key, value in _block(table, *handle):
            entries[key.decode()] = dict(_fields(value))
    count = entries.pop("")[1]  # the header's first field is the number of data files

    def data_file(number: int) -> PinnedFile:
        return files[index.path.parent / f"{index.path.name.removesuffix(SUFFIX)}.data-{number:05}-of-{count:05}"]

    return {name: _tensor(name, entry, data_file(entry.get(_FILE, 0))) for name, entry in entries.items()}


def _tensor(name: str, entry: dict[int, Any], file: PinnedFile) -> Tensor:
    dimensions = [value for field, value in _fields(entry.get(_SHAPE, b"")) if field == 2]
    shape = [dict(_fields(dimension)).get(1, 0) for dimension in dimensions]
    start = entry.get(_OFFSET, 0)
    size = entry.get(_SIZE, 0)
    dtype = _DTYPES.get(entry.get(_DTYPE, 0))
    require_counts(start, size, *shape)
    if _SLICES in entry:
        raise InputError(f"{name} in {file} is saved in slices, which launch does not read. Save it whole.")
    if start + size > file.size:
        raise InputError(f"{file} is cut short: it ends before {name} does. Copy or download it again.")
    require(dtype is None or size == math.prod(shape) * np.dtype(dtype).itemsize, "a tensor's size is wrong")
    checksum = Checksum(name, start, start + size, _unmasked(entry.get(_CHECKSUM, 0)), google_crc32c.extend)
    return stored_tensor(file, start, shape, dtype or np.uint8, checksum=checksum)


def _unmasked(stored: int) -> int:
    """The CRC behind a stored one, which LevelDB has rotated and added a constant to."""
    rotated = (stored - 0xA282EAD8) & 0xFFFFFFFF
    return (rotated << 15 | rotated >> 17) & 0xFFFFFFFF


def _block(table: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """A block's keys and values. After it come a compression code and a checksum; it ends with restart offsets."""
    block = table[offset : offset + size + 1]
    trailer = table[offset + size + 1 : offset + size + 5]
    stored = _unmasked(int.from_bytes(trailer, "little"))
    require(len(trailer) == 4 and google_crc32c.value(block) == stored, "a checksum is wrong")
    require(block[-1] == 0, "it is compressed")
    end = size - 4 - 4 * int.from_bytes(block[-5:-1], "little")
    stream = io.BytesIO(block)
    key = b""
    while stream.tell() < end:
        shared = _varint(stream)
        fresh = _varint(stream)
        length = _varint(stream)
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


# A bundle has several files and no fixed name: tf_names.py finds them.
FORMAT = FileFormat(recognises, read_headers)

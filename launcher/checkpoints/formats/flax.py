"""Flax's msgpack: one nested map with no index. It is walked by seeking, since msgpack would load every array."""

import itertools
import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from launcher.checkpoints.extent import stored_tensor
from launcher.checkpoints.formats.base import FileFormat
from launcher.checkpoints.formats.damage import require, require_counts, require_few
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles
from launcher.checkpoints.tensor import Tensor, joined, sliceable

_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}
_LISTS = {*range(0x90, 0xA0), 0xDC, 0xDD}
_SHORT_TEXTS = {*range(0xA1, 0xC0), 0xD9}
_LENGTH_BYTES = {0xC7: 1, 0xC8: 2, 0xC9: 4}  # after each code of an extension
_BIN_LENGTH_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_FIXED_16 = 0xD8  # an extension of 16 bytes
_ARRAY_EXTENSION = 1
_LONGEST_PLAIN_VALUE = 4096


def recognises(_file: PinnedFile, start: bytes) -> bool:
    """The file starts with a small map whose first key is text, or with a large map."""
    if len(start) <= 3:
        return False
    is_small_map = start[0] in range(0x81, 0x90) and start[1] in _SHORT_TEXTS
    return is_small_map or start[0] == 0xDE


def read_headers(file: PinnedFile, _files: PinnedFiles) -> dict[str, Tensor]:
    return parameters_of({name: leaf for name, leaf in read_leaves(file).items() if isinstance(leaf, Tensor)})


def read_leaves(file: PinnedFile) -> dict[str, Any]:
    """The tree's leaves, by dotted path."""
    with file.open() as opened:
        tree = _read_value(file, opened, itertools.count())
        return dict(_flattened("", tree))


def parameters_of(leaves: dict[str, Any]) -> dict[str, Any]:
    """The model's own tree. A train state repeats its every name and shape for the optimiser."""
    tables = (name.removesuffix("wte.embedding") for name in leaves if name.endswith("wte.embedding"))
    roots = [root.removesuffix("transformer.") for root in tables if "opt_state" not in root]
    root = min(roots, key=lambda root: ("params" not in root.split("."), len(root)), default="")
    return {name.removeprefix(root): leaf for name, leaf in leaves.items() if name.startswith(root)}


def _flattened(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield path, value
    elif value.get("__msgpack_chunked_array__"):  # arrays over 1 GiB are saved flat, in parts
        shape = list(value["shape"].values())
        flat = joined(list(value["chunks"].values()), 0)
        require_counts(*shape)
        require(flat.shape == (math.prod(shape),), "an array's parts do not add up")
        row = math.prod(shape[1:])

        def read(box: tuple[slice, ...]) -> np.ndarray:
            rows = flat[box[0].start * row : box[0].stop * row].read()
            return rows.reshape(-1, *shape[1:])[:, *box[1:]]

        yield path, sliceable(flat.file, shape, flat.dtype, read)
    else:
        for key, child in value.items():
            yield from _flattened(f"{path}.{key}" if path else str(key), child)


def _read_value(file: PinnedFile, opened: IO[bytes], seen: Iterator[int]) -> Any:
    """The value at the file's position, which moves past it. Lists become maps by index, and arrays lazy tensors."""
    import msgpack

    require_few(next(seen) // 2)  # an entry is a key and a value
    start = opened.tell()
    head = opened.read(_LONGEST_PLAIN_VALUE)
    code = head[0]
    unpacker = msgpack.Unpacker(max_buffer_size=_LONGEST_PLAIN_VALUE)
    try:
        if code in _LENGTH_BYTES or code == _FIXED_16:
            tensor, end = _read_extension(file, start, head, unpacker)
            opened.seek(end)
            return tensor
        unpacker.feed(head)
        if code in _MAPS:
            value = unpacker.read_map_header()
        elif code in _LISTS:
            value = unpacker.read_array_header()
        else:
            value = unpacker.unpack()
    except msgpack.UnpackException as error:
        raise ValueError("a value is cut off") from error
    opened.seek(start + unpacker.tell())
    if code not in _MAPS and code not in _LISTS:
        return value
    entries = {}
    for index in range(value):
        key = _read_value(file, opened, seen) if code in _MAPS else index
        entries[key] = _read_value(file, opened, seen)
    return entries


def _read_extension(file: PinnedFile, start: int, head: bytes, unpacker: Any) -> tuple[Tensor | None, int]:
    """The array in the extension that begins with `head`, or None for another kind, and where the extension ends."""
    code = head[0]
    body = 2 + _LENGTH_BYTES.get(code, 0)  # after the code, the length and the kind
    length = 16 if code == _FIXED_16 else int.from_bytes(head[1 : body - 1])
    end = start + body + length
    require(end <= file.size, "it ends before its tensors do")
    if head[body - 1] != _ARRAY_EXTENSION:
        return None, end
    unpacker.feed(head[body:])
    unpacker.read_array_header()
    shape = unpacker.unpack()
    dtype = np.dtype(unpacker.unpack())
    require_counts(*shape)
    bin_header = body + unpacker.tell()
    data = start + bin_header + 1 + _BIN_LENGTH_BYTES[head[bin_header]]
    require(not dtype.hasobject and end - data == math.prod(shape) * dtype.itemsize, "an array's size is wrong")
    return stored_tensor(file, data, shape, dtype), end


FORMAT = FileFormat(recognises, read_headers, usual_names=("flax_model.msgpack",), suffixes=(".msgpack",))

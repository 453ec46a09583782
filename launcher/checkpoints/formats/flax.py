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

_MAPS, _LISTS = {*range(0x80, 0x90), 0xDE, 0xDF}, {*range(0x90, 0xA0), 0xDC, 0xDD}
_LENGTH_BYTES = {0xC7: 1, 0xC8: 2, 0xC9: 4}  # after each code of an extension
_BIN_LENGTH_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_FIXED_16, _ARRAY_EXTENSION = 0xD8, 1
_LONGEST_PLAIN_VALUE = 4096


def recognises(_file: PinnedFile, start: bytes) -> bool:
    return len(start) > 3 and (
        (start[0] in range(0x81, 0x90) and start[1] in (*range(0xA1, 0xC0), 0xD9)) or start[0] == 0xDE
    )


def read_headers(file: PinnedFile, _files: PinnedFiles) -> dict[str, Tensor]:
    return parameters_of({name: leaf for name, leaf in read_leaves(file).items() if isinstance(leaf, Tensor)})


def read_leaves(file: PinnedFile) -> dict[str, Any]:
    """By dotted path."""
    with file.open() as opened:
        return dict(_flattened("", _read_value(file, opened, file.size, itertools.count())))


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
        shape, flat = list(value["shape"].values()), joined(list(value["chunks"].values()), 0)
        require_counts(*shape)
        require(flat.shape == (math.prod(shape),), "an array's parts do not add up")
        row = math.prod(shape[1:])

        def read(box: tuple[slice, ...]) -> np.ndarray:
            return flat[box[0].start * row : box[0].stop * row].read().reshape(-1, *shape[1:])[:, *box[1:]]

        yield path, sliceable(flat.file, shape, flat.dtype, read)
    else:
        for key, child in value.items():
            yield from _flattened(f"{path}.{key}" if path else str(key), child)


def _read_value(file: PinnedFile, opened: IO[bytes], size: int, seen: Iterator[int]) -> Any:
    import msgpack

    require_few(next(seen) // 2)  # an entry is a key and a value
    start, head = opened.tell(), opened.read(_LONGEST_PLAIN_VALUE)
    code, unpacker = head[0], msgpack.Unpacker(max_buffer_size=_LONGEST_PLAIN_VALUE)
    try:
        if code in _LENGTH_BYTES or code == _FIXED_16:
            body = 2 + _LENGTH_BYTES.get(code, 0)
            end = start + body + (16 if code == _FIXED_16 else int.from_bytes(head[1 : body - 1]))
            require(end <= size, "it ends before its tensors do")
            opened.seek(end)
            if head[body - 1] != _ARRAY_EXTENSION:
                return None
            unpacker.feed(head[body:])
            unpacker.read_array_header()
            shape, dtype = unpacker.unpack(), np.dtype(unpacker.unpack())
            require_counts(*shape)
            data = start + body + unpacker.tell() + 1 + _BIN_LENGTH_BYTES[head[body + unpacker.tell()]]
            require(not dtype.hasobject and end - data == math.prod(shape) * dtype.itemsize, "an array's size is wrong")
            return stored_tensor(file, data, shape, dtype)
        unpacker.feed(head)
        read = (
            unpacker.read_map_header
            if code in _MAPS
            else unpacker.read_array_header
            if code in _LISTS
            else unpacker.unpack
        )
        value = read()
    except msgpack.UnpackException as error:
        raise ValueError("a value is cut off") from error
    opened.seek(start + unpacker.tell())
    if code in _MAPS:
        return {_read_value(file, opened, size, seen): _read_value(file, opened, size, seen) for _ in range(value)}
    return {index: _read_value(file, opened, size, seen) for index in range(value)} if code in _LISTS else value


FORMAT = FileFormat(recognises, read_headers, usual_names=("flax_model.msgpack",), suffixes=(".msgpack",))

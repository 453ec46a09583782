"""The two containers of torch.save, zip and legacy, read as a tree with lazy tensors at its leaves."""

import io
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, cast

import ml_dtypes
import numpy as np

from launcher.checkpoints.extent import stored_tensor
from launcher.checkpoints.formats.damage import require, require_counts
from launcher.checkpoints.formats.pickles import MOST_PICKLE_BYTES, Builder, Placeholder, unpickle
from launcher.checkpoints.formats.zips import Member, entries_of, locate_member
from launcher.checkpoints.pinned import PinnedFile, parsed_once
from launcher.checkpoints.tensor import Tensor
from launcher.errors import InputError

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_MOST_AXES = 16
_STORAGE_TYPES = {
    "Float": np.float32,
    "Half": np.float16,
    "BFloat16": ml_dtypes.bfloat16,
    "Double": np.float64,
    "Long": np.int64,
    "Int": np.int32,
    "Short": np.int16,
    "Char": np.int8,
    "Byte": np.uint8,
    "Bool": np.bool_,
    "ComplexFloat": np.complex64,
    "ComplexDouble": np.complex128,
    "QInt8": np.int8,
    "QInt32": np.int32,
    **dict.fromkeys(("QUInt8", "QUInt4x2", "QUInt2x4", "Untyped"), np.uint8),
}
# Types that have no storage class of their own. Their tensors name them.
_NEWER_TYPES = {
    "torch.uint16": np.uint16,
    "torch.uint32": np.uint32,
    "torch.uint64": np.uint64,
    "torch.float8_e4m3fn": ml_dtypes.float8_e4m3fn,
    "torch.float8_e5m2": ml_dtypes.float8_e5m2,
}


@dataclass(frozen=True, repr=False)
class _Storage:
    member: Member
    dtype: np.dtype
    first: int  # the item at which it starts: before torch 0.4.1, a storage could be a view of another


class _PickleReader:
    """The start of a legacy file. Its pickles end only where they say, so nothing is read before they ask for it."""

    def __init__(self, opened: IO[bytes]) -> None:
        self._opened = opened
        self._room = MOST_PICKLE_BYTES

    def read(self, size: int) -> bytes:
        return self._counted(self._opened.read(min(size, self._room)))

    def readline(self) -> bytes:
        return self._counted(self._opened.readline(self._room))

    def _counted(self, content: bytes) -> bytes:
        self._room -= len(content)
        return content


def is_torch_file(start: bytes) -> bool:
    return start.startswith(b"PK\x03\x04") or (start.startswith(b"\x80") and _LEGACY_MAGIC in start[:32])


@parsed_once
def read_tree(file: PinnedFile) -> Any:
    """What was given to torch.save: plain values as they were, `Tensor`s, and `Placeholder`s for other objects.

    A damaged file raises what `damage_explained` catches.
    """
    with file.open() as opened:
        is_zip = opened.read(2) == b"PK"
        pickled, members = _open_zip(file, opened) if is_zip else _open_legacy(opened)
    end = max((member.start + member.length for member in members.values()), default=0)
    require(end <= file.size, "it ends before its tensors do")

    def load_storage(key: str, dtype: np.dtype, first: int) -> _Storage:
        return _Storage(members[key], dtype, first)

    return unpickle(pickled, _builders(file), _persistent_loader(load_storage))


def _open_zip(file: PinnedFile, opened: IO[bytes]) -> tuple[IO[bytes], dict[str, Member]]:
    """The pickle, and where each storage lies in the file."""
    members = {entry.filename.partition("/")[2]: locate_member(file, opened, entry) for entry in entries_of(opened)}
    if "data.pkl" not in members:
        raise InputError(f"{file} is an archive, not the weights themselves. Unpack it first.")
    if "byteorder" in members and _content(file, members["byteorder"]) != b"little":
        raise InputError(f"{file} was saved on a big-endian machine. Load it with torch, and save it again.")
    pickled = io.BytesIO(_content(file, members["data.pkl"]))
    return pickled, {name.removeprefix("data/"): member for name, member in members.items()}


def _content(file: PinnedFile, member: Member) -> bytes:
    require(member.length <= MOST_PICKLE_BYTES, f"its pickle is over {MOST_PICKLE_BYTES:,} bytes")
    content = file.read(member.start, member.start + member.length)
    if member.checksum:
        member.checksum.verify(file, member.start, content)
    return content.tobytes()


def _open_legacy(opened: IO[bytes]) -> tuple[IO[bytes], dict[str, Member]]:
    """The pickle, and where each storage lies. Only a first pass over the pickle tells the storages' types."""
    opened.seek(0)
    pickles = cast(IO[bytes], _PickleReader(opened))
    for _ in ("magic", "protocol", "system"):
        unpickle(pickles)
    start = opened.tell()
    item_bytes: dict[str, int] = {}

    def note_storage(key: str, dtype: np.dtype, _first: int) -> None:
        item_bytes[key] = dtype.itemsize

    unpickle(pickles, load_persistent=_persistent_loader(note_storage))
    stop = opened.tell()
    keys = unpickle(pickles)
    position = opened.tell()
    opened.seek(start)
    pickled = io.BytesIO(opened.read(stop - start))
    members = {}
    for key in keys:
        require(isinstance(key, str) and key not in members, "its list of storages is wrong")
        opened.seek(position)
        length = struct.unpack("<Q", opened.read(8))[0] * item_bytes[key]
        members[key] = Member(position + 8, length)
        position += 8 + length
    return pickled, members


def _persistent_loader(load_storage: Callable[[str, np.dtype, int], Any]) -> Builder:
    """What reads torch's references to things outside the pickle."""

    def load(reference: Any) -> Any:
        if reference[0] == "module":  # the legacy form keeps the source of a model's class
            return reference[1]
        _, storage_type, key = reference[:3]
        kind = storage_type.name.rpartition(".")[2].removesuffix("Storage")
        require(kind in _STORAGE_TYPES and isinstance(key, str), "a storage has no type or no name")
        view = reference[5] if len(reference) > 5 else None
        first = view[1] if view else 0
        require_counts(first)
        return load_storage(key, np.dtype(_STORAGE_TYPES[kind]), first)

    return load


def _builders(file: PinnedFile) -> dict[str, Builder]:
    """Stand-ins for the functions with which torch rebuilds a tensor."""

    def typed(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
        if any(rest[2:]):  # the marks of a lazy negation or conjugate
            return Placeholder("torch.Tensor")
        return _tensor(file, storage, storage.dtype, offset, shape, strides)

    def untyped(storage: _Storage, offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
        kind = _NEWER_TYPES.get(rest[2].name)
        if kind is None:
            return Placeholder("torch.Tensor")
        return _tensor(file, storage, np.dtype(kind), offset, shape, strides)

    def parameter(tensor: Any, *_: Any) -> Any:
        return tensor

    def with_attributes(function: Placeholder, kind: Placeholder, arguments: Any, _state: Any) -> Any:
        is_plain = kind.name in ("torch.Tensor", "torch.nn.parameter.Parameter")
        if is_plain and function.name == "torch._utils._rebuild_tensor_v2":
            return typed(*arguments[:8])
        return Placeholder(kind.name)

    return {
        "torch._utils._rebuild_tensor": typed,
        "torch._utils._rebuild_tensor_v2": typed,
        "torch._utils._rebuild_tensor_v3": untyped,
        "torch._utils._rebuild_parameter": parameter,
        "torch._utils._rebuild_parameter_with_state": parameter,
        "torch._tensor._rebuild_from_type_v2": with_attributes,
    }


def _tensor(file: PinnedFile, storage: _Storage, dtype: np.dtype, offset: int, shape: Any, strides: Any) -> Tensor:
    require(len(shape) == len(strides) <= _MOST_AXES, "a tensor's axes are wrong")
    require_counts(offset, *shape, *strides)
    first = storage.first + offset
    last = first + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    member = storage.member
    is_inside = (last + 1) * dtype.itemsize <= member.length
    require(is_inside or not all(shape), "a tensor reaches outside its storage")
    steps = tuple(stride * dtype.itemsize for stride in strides)
    return stored_tensor(file, member.start + first * dtype.itemsize, tuple(shape), dtype, steps, member.checksum)

"""PyTorch's .bin files, zip and legacy. Their pickles are interpreted as data: nothing that they name is run."""

import io
import pickletools
import struct
from dataclasses import dataclass
from typing import IO, Any

import ml_dtypes
import numpy as np

from launcher.checkpoints.extent import stored_tensor
from launcher.checkpoints.formats.base import FileFormat
from launcher.checkpoints.formats.damage import require, require_counts, require_few
from launcher.checkpoints.formats.zips import Member, entries_of, locate_member
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles
from launcher.checkpoints.tensor import Tensor
from launcher.errors import InputError, brief

_MOST_PICKLE_BYTES = 16 << 20  # GPT-J-6B's is under 100 kB
_OPCODES_A_TENSOR = 12  # at the least
_NOT_A_STATE_DICT = "holds more than a model's tensors. Save the model's state_dict() alone."
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_STORAGES = {
    f"torch {name}Storage": np.dtype(kind)
    for name, kind in {
        "Float": np.float32,
        "Half": np.float16,
        "BFloat16": ml_dtypes.bfloat16,
        "Double": np.float64,
        "Long": np.int64,
        "Int": np.int32,
        "Char": np.int8,
        "Byte": np.uint8,
        "Bool": np.bool_,
    }.items()
}


class _Refused(Exception):
    """A whole file that we will not load."""


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: np.dtype


@dataclass(frozen=True)
class _View:
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


_BUILDERS: dict[str, Any] = {
    "collections OrderedDict": lambda pairs=(): {_text(key): value for key, value in pairs},
    "torch._utils _rebuild_tensor_v2": lambda *arguments: _View(*arguments[:4]),
    "torch._utils _rebuild_parameter": lambda view, *_: view,
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINSTRING", "SHORT_BINSTRING"),
}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def recognises(_file: PinnedFile, start: bytes) -> bool:
    return start.startswith(b"PK\x03\x04") or (start.startswith(b"\x80") and _LEGACY_MAGIC in start[:32])


def read_headers(file: PinnedFile, _files: PinnedFiles) -> dict[str, Tensor]:
    try:
        with file.open() as opened:
            is_zip = opened.read(2) == b"PK"
            state, storages = _read_zip(file, opened) if is_zip else _read_legacy(opened)
        end = max((storage.start + storage.length for storage in storages.values()), default=0)
        require(end <= file.size, "it ends before its tensors do")
        return {name: _tensor(file, view, storages[view.storage.key]) for name, view in _views(state).items()}
    except _Refused as reason:
        raise InputError(f"{file} {reason}") from None


def _views(state: dict[Any, Any]) -> dict[str, _View]:
    if not all(isinstance(name, str) and isinstance(view, _View) for name, view in state.items()):
        raise _Refused(_NOT_A_STATE_DICT)
    return state


def _tensor(file: PinnedFile, view: _View, storage: Member) -> Tensor:
    dtype = view.storage.dtype
    require_counts(view.offset, *view.shape, *view.strides)
    last = view.offset + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
    is_inside = (last + 1) * dtype.itemsize <= storage.length
    require(is_inside or not all(view.shape), "a tensor reaches outside its storage")
    strides = tuple(stride * dtype.itemsize for stride in view.strides)
    offset = storage.start + view.offset * dtype.itemsize
    return stored_tensor(file, offset, tuple(view.shape), dtype, strides, storage.checksum)


def _read_zip(file: PinnedFile, opened: IO[bytes]) -> tuple[Any, dict[str, Member]]:
    """The state dict, and where each storage lies in the file."""
    members = {entry.filename.partition("/")[2]: locate_member(file, opened, entry) for entry in entries_of(opened)}
    if "data.pkl" not in members:
        raise _Refused("is an archive, not the weights themselves. Unpack it first.")
    if "byteorder" in members and _content(file, members["byteorder"]) != b"little":
        raise _Refused("was saved on a big-endian machine. Load it with torch, and save it again.")
    state = _interpret(io.BytesIO(_content(file, members["data.pkl"])))
    return state, {name.removeprefix("data/"): member for name, member in members.items()}


def _content(file: PinnedFile, member: Member) -> bytes:
    require(member.length <= _MOST_PICKLE_BYTES, f"its pickle is over {_MOST_PICKLE_BYTES:,} bytes")
    content = file.read(member.start, member.start + member.length)
    if member.checksum:
        member.checksum.verify(file, member.start, content)
    return content.tobytes()


def _read_legacy(opened: IO[bytes]) -> tuple[Any, dict[str, Member]]:
    opened.seek(0)
    pickles = io.BytesIO(opened.read(_MOST_PICKLE_BYTES))
    _magic, _protocol, _system, state, keys = (_interpret(pickles) for _ in range(5))
    item_bytes = {view.storage.key: view.storage.dtype.itemsize for view in _views(state).values()}
    storages = {}
    position = pickles.tell()
    for key in map(_text, keys):
        opened.seek(position)
        length = struct.unpack("<Q", opened.read(8))[0] * item_bytes[key]
        storages[key] = Member(position + 8, length)
        position += 8 + length
    return state, storages


def _text(key: object) -> str:
    """A key, which must be text: hashing a nest of tuples can take for ever."""
    if not isinstance(key, str):
        raise _Refused(_NOT_A_STATE_DICT)
    return key


def _allowed(name: str) -> Any:
    if name not in _BUILDERS and name not in _STORAGES:
        raise _Refused(
            f"names {brief(name.replace(' ', '.'))}, which is code and not a tensor, so it will not be loaded. "
            "If you trust the file, load it with torch and save its state_dict() alone."
        )
    return (_BUILDERS | _STORAGES)[name]


def _interpret(pickled: IO[bytes]) -> Any:
    """A pickle's value, by a state dict's opcodes. `pickle.Unpickler` would size its memo by a number in the file."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def take(count: int | None = None) -> list[Any]:
        start = marks.pop() if count is None else len(stack) - count
        taken = stack[start:]
        del stack[start:]
        return taken

    for count, (opcode, argument, _) in enumerate(pickletools.genops(pickled)):
        require_few(count // _OPCODES_A_TENSOR)
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name if name in _LITERALS or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case name if name in _TUPLES or name == "TUPLE":
                stack.append(tuple(take(_TUPLES.get(name))))
            case "EMPTY_LIST" | "EMPTY_DICT":
                stack.append([] if opcode.name == "EMPTY_LIST" else {})
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "APPEND" | "APPENDS":
                items = take(1 if opcode.name == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = take(2 if opcode.name == "SETITEM" else None)
                stack[-1].update(zip(map(_text, items[::2]), items[1::2], strict=True))
            case "GLOBAL" | "STACK_GLOBAL":
                qualified = str(argument) if argument else " ".join(take(2))
                stack.append(_allowed(qualified))
            case "REDUCE":
                builder, arguments = take(2)
                stack.append(builder(*arguments))
            case "BUILD":  # a state dict's _metadata
                stack.pop()
            case "BINPERSID":
                _, dtype, key, *_ = stack.pop()
                require(isinstance(dtype, np.dtype), "a storage has no type")
                stack.append(_Storage(_text(key), dtype))
            case _:
                raise _Refused(_NOT_A_STATE_DICT)
    return stack.pop()


FORMAT = FileFormat(recognises, read_headers, usual_names=("pytorch_model.bin",), suffixes=(".bin", ".pt", ".pth"))

"""mesh-transformer-jax's step folders. Each shard is one list of unnamed leaves, cut into 16 npz files."""

import functools
import io
import itertools
import math
import tokenize
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, Literal

import ml_dtypes
import numpy as np

from launcher.checkpoints.extent import stored_tensor
from launcher.checkpoints.formats.damage import damage_explained, require, require_counts
from launcher.checkpoints.formats.zips import entries_of, locate_member
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles
from launcher.checkpoints.remote import AnyPath
from launcher.checkpoints.tensor import Tensor, joined, sliceable
from launcher.errors import InputError

FILES = 16
_NPY_MAGIC = np.lib.format.magic(1, 0)
# How the shards' copies make one tensor: joined along an axis, summed, or shard 0's alone, as only that one learns.
Merge = Literal[0, 1, "sum", "first"]
_LAYER: dict[str, Merge] = {
    "query.weight": 1,
    "value.weight": 1,
    "key.weight": 1,
    "attention_out.weight": 0,
    "mlp_in.bias": 0,
    "mlp_in.weight": 1,
    "mlp_out.bias": "sum",
    "mlp_out.weight": 0,
    "attention_norm.bias": "first",
    "attention_norm.weight": "first",
}
_HEAD: dict[str, Merge] = {"head.bias": 0, "head.weight": 1, "final_norm.bias": "first", "final_norm.weight": "first"}
TABLES = ("positions.weight", "embedding.weight")  # stored with a row for each entry, the canonical transposed


def leaf_order(layers: int, learned_positions: bool) -> dict[str, Merge]:
    """Each parameter's canonical name, in the order of the list. Modules sort as text: 0, 1, 10, 11, 2, ..."""
    order: dict[str, Merge] = {"positions.weight": 1} if learned_positions else {}
    order |= {"embedding.bias": "sum", "embedding.weight": 0}
    for layer in sorted(range(layers), key=str):
        order |= {f"layers.{layer}.{name}": merge for name, merge in _LAYER.items()}
    return order | _HEAD


def count_shards(step: AnyPath) -> int:
    return next(shard for shard in itertools.count() if not (step / f"shard_{shard}" / "0.npz").is_file())


def read_headers(step: AnyPath, files: PinnedFiles) -> dict[str, Tensor]:
    shards = [_parameters(step / f"shard_{shard}", files) for shard in range(max(1, count_shards(step)))]
    first = shards[0]
    layers, extra = divmod(len(first) - 6, len(_LAYER))
    learned_positions = extra == 1 and len(first[0].shape) == 2
    if layers < 1 or extra != learned_positions:
        raise InputError(
            f"{step} has {len(first)} parameters a shard, which is not a model with layernorm and rotary or fixed "
            "positions. launch does not compute t5 positions or the other norms."
        )
    for number, leaves in enumerate(shards):
        if [(leaf.shape, leaf.dtype) for leaf in leaves] != [(leaf.shape, leaf.dtype) for leaf in first]:
            raise InputError(f"{step}/shard_{number} does not match shard_0: they are of different saves.")
    order = leaf_order(layers, learned_positions)
    width, share = first[list(order).index("layers.0.query.weight")].shape
    if share * len(shards) < width:
        raise InputError(
            f"{step}/shard_{len(shards)}/0.npz is missing: the weights are cut into {width // share} shards."
        )
    merged = {name: _merged(copies, merge) for (name, merge), *copies in zip(order.items(), *shards, strict=True)}
    return {name: tensor.transposed() if name in TABLES else tensor for name, tensor in merged.items()}


def _merged(copies: Sequence[Tensor], merge: Merge) -> Tensor:
    first = copies[0]
    if merge == "first":
        return first
    if merge == "sum":  # in float64, so that the sum is rounded once
        return sliceable(
            first.file, first.shape, np.float32,
            lambda box: np.sum([copy[box].read().astype(np.float64) for copy in copies], 0).astype(np.float32),
        )  # fmt: skip
    return joined(copies, merge)


def _parameters(shard: AnyPath, files: PinnedFiles) -> list[Tensor]:
    """They come just before the last leaf, the step. A full list starts with a count and both of Adam's moments."""
    members = []
    for path in (shard / f"{number}.npz" for number in range(FILES)):
        with damage_explained(path), files[path].open() as opened:
            entries = sorted(entries_of(opened), key=lambda entry: int(entry.filename[4:-4]))
        members += [(files[path], entry) for entry in entries]
    is_full = not next(_leaves(members[:1])).shape
    count = (len(members) - 3) // 3 if is_full else len(members) - 1
    return list(_leaves(members[-count - 1 : -1]))


def _leaves(members: list[tuple[PinnedFile, zipfile.ZipInfo]]) -> Iterator[Tensor]:
    require(members, "it holds no parameters")
    for file, own in itertools.groupby(members, key=lambda member: member[0]):
        with damage_explained(file), file.open() as opened:
            leaves = [_leaf(file, opened, member) for _, member in own]
        yield from leaves


def _leaf(file: PinnedFile, opened: IO[bytes], entry: zipfile.ZipInfo) -> Tensor:
    member = locate_member(file, opened, entry)
    opened.seek(member.start)
    header = opened.read(len(_NPY_MAGIC) + 2)
    require(header.startswith(_NPY_MAGIC), "an array has an unknown header")
    header += opened.read(int.from_bytes(header[-2:], "little"))
    shape, column_major, dtype = _described(header.removeprefix(_NPY_MAGIC))
    checksum = member.checksum and member.checksum.after(header)
    end = opened.tell() + math.prod(shape) * dtype.itemsize
    require(not dtype.hasobject and end == member.start + member.length <= file.size, "an array's size is wrong")
    if column_major:
        return stored_tensor(file, opened.tell(), shape[::-1], dtype, checksum=checksum).transposed()
    return stored_tensor(file, opened.tell(), shape, dtype, checksum=checksum)


@functools.lru_cache(64)  # thousands of leaves share a few headers, which NumPy parses as Python
def _described(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    try:
        shape, column_major, dtype = np.lib.format.read_array_header_1_0(io.BytesIO(header))
    except tokenize.TokenError as error:
        raise ValueError("an array's header is broken") from error
    require_counts(*shape)
    is_bfloat16 = dtype.kind == "V" and dtype.itemsize == 2  # NumPy has no name for it
    return shape, column_major, np.dtype(ml_dtypes.bfloat16) if is_bfloat16 else dtype

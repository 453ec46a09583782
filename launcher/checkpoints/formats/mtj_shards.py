"""mesh-transformer-jax's step folders. Each shard is one list of unnamed leaves, cut into 16 npz files."""

import functools
import io
import itertools
import math
import re
import tokenize
import zipfile
from collections.abc import Iterator
from typing import IO

import ml_dtypes
import numpy as np

from launcher.checkpoints.extent import stored_tensor
from launcher.checkpoints.formats.base import FolderFormat
from launcher.checkpoints.formats.damage import damage_explained, require, require_counts
from launcher.checkpoints.formats.zips import entries_of, locate_member
from launcher.checkpoints.layouts.mesh_transformer_jax import (
    LEAVES_OUTSIDE_LAYERS,
    LEAVES_PER_LAYER,
    leaf_order,
    merge_shards,
)
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles
from launcher.checkpoints.remote import AnyPath
from launcher.checkpoints.tensor import Tensor
from launcher.errors import InputError

FILES = 16
_NPY_MAGIC = np.lib.format.magic(1, 0)


def recognises(step: AnyPath) -> bool:
    return _has_shard(step, 0)


def count_shards(step: AnyPath) -> int:
    count = 0
    while _has_shard(step, count):
        count += 1
    return count


def _has_shard(step: AnyPath, shard: int) -> bool:
    return (step / f"shard_{shard}" / "0.npz").is_file()


def read_headers(step: AnyPath, files: PinnedFiles) -> dict[str, Tensor]:
    shards = [_parameters(step / f"shard_{shard}", files) for shard in range(max(1, count_shards(step)))]
    first = shards[0]
    layers, extra = divmod(len(first) - LEAVES_OUTSIDE_LAYERS, LEAVES_PER_LAYER)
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
    return merge_shards(shards, order)


def _parameters(shard: AnyPath, files: PinnedFiles) -> list[Tensor]:
    """One shard's parameters, which come just before the last leaf, the step.

    A full list starts with a count and both of Adam's moments.
    """
    members = []
    for path in (shard / f"{number}.npz" for number in range(FILES)):
        with damage_explained(path), files[path].open() as opened:
            entries = sorted(entries_of(opened), key=_array_number)
        members += [(files[path], entry) for entry in entries]
    is_full = not next(_leaves(members[:1])).shape
    count = (len(members) - 3) // 3 if is_full else len(members) - 1
    return list(_leaves(members[-count - 1 : -1]))


def _array_number(entry: zipfile.ZipInfo) -> int:
    return int(entry.filename[len("arr_") : -len(".npy")])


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
    shape, column_major, dtype = _parse_npy_header(header.removeprefix(_NPY_MAGIC))
    checksum = member.checksum and member.checksum.after(header)
    end = opened.tell() + math.prod(shape) * dtype.itemsize
    require(not dtype.hasobject and end == member.start + member.length <= file.size, "an array's size is wrong")
    if column_major:
        return stored_tensor(file, opened.tell(), shape[::-1], dtype, checksum=checksum).transposed()
    return stored_tensor(file, opened.tell(), shape, dtype, checksum=checksum)


@functools.lru_cache(64)  # thousands of leaves share a few headers, which NumPy parses as Python
def _parse_npy_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    try:
        shape, column_major, dtype = np.lib.format.read_array_header_1_0(io.BytesIO(header))
    except tokenize.TokenError as error:
        raise ValueError("an array's header is broken") from error
    require_counts(*shape)
    is_bfloat16 = dtype.kind == "V" and dtype.itemsize == 2  # NumPy has no name for it
    return shape, column_major, np.dtype(ml_dtypes.bfloat16) if is_bfloat16 else dtype


FORMAT = FolderFormat(
    recognises,
    read_headers,
    marks=re.compile(r"shard_\d+").fullmatch,
    count_shards=count_shards,
    implies_gpt2_tokens=True,
)

"""Orbax checkpoints of any version, read with TensorStore alone. `_sharding` only records the writer's mesh."""

import contextlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from launcher.checkpoints.chunked import chunked_tensor
from launcher.checkpoints.formats import flax
from launcher.checkpoints.formats.base import FolderFormat
from launcher.checkpoints.formats.damage import damage_explained, require
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles
from launcher.checkpoints.remote import AnyPath
from launcher.checkpoints.remote_errors import cause_of
from launcher.checkpoints.tensor import Box, Tensor
from launcher.errors import LaunchError
from launcher.util.sizes import ceil_div

_MARKERS = ("_METADATA", "manifest.ocdbt", "_sharding")
UNFINISHED = ".orbax-checkpoint-tmp"
_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
_MOST_READS_AN_AXIS = 32
_TREE_CACHE = "cache_pool#tree"
_MOST_TREE_BYTES = 64 << 20


def recognises(folder: AnyPath) -> bool:
    return UNFINISHED not in folder.name and any((folder / name).is_file() for name in _MARKERS)


def read_headers(folder: AnyPath, files: PinnedFiles) -> dict[str, Tensor]:
    with _secrets_hidden(folder):
        return _tensors_in(folder, files)


def _tensors_in(folder: AnyPath, files: PinnedFiles) -> dict[str, Tensor]:
    import tensorstore

    base = _store_of(folder)
    # Only the store's tree is cached, or each array's every read would fetch it again.
    context = tensorstore.Context({_TREE_CACHE: {"total_bytes_limit": _MOST_TREE_BYTES}})
    is_ocdbt = (folder / "manifest.ocdbt").is_file()
    # OCDBT never rewrites a data file, so its manifest stands for the version of them all.
    manifest = [files[folder / "manifest.ocdbt"]] if is_ocdbt else []
    store_spec = {"driver": "ocdbt", "base": base, "cache_pool": _TREE_CACHE} if is_ocdbt else base
    store = tensorstore.KvStore.open(store_spec, context=context).result()
    listed = [key.decode() for key in store.list().result()] if is_ocdbt else _files_under(folder)
    keys = [key.partition("/") for key in listed]
    chunks = defaultdict(list)  # by array
    for name, _, rest in keys:
        if rest and rest not in _DRIVERS:
            chunks[name].append(folder / name / rest)
    # Older versions kept replicated arrays in this file, and a placeholder for each of the others.
    leaves = flax.read_leaves(files[folder / "checkpoint"]) if (folder / "checkpoint").is_file() else {}
    leaves |= {name: (name, _DRIVERS[rest]) for name, _, rest in keys if rest in _DRIVERS}
    keeps_zeros = _keeps_chunks_of_zeros(folder)

    def tensor(name: str, driver: str) -> Tensor:
        # `_read` looks at the files' versions itself.
        options = {"driver": driver, "recheck_cached_data": False, "recheck_cached_metadata": False}
        array = tensorstore.open(options, kvstore=store / f"{name}/", context=context, read=True).result()
        # A missing chunk would read as zeros, with no error.
        grid = zip(array.shape, array.chunk_layout.write_chunk.shape or (), strict=True)
        expected_chunks = math.prod(ceil_div(size, chunk or 1) for size, chunk in grid)
        may_omit_chunks = not keeps_zeros and array.fill_value is not None
        require(len(chunks[name]) >= expected_chunks or may_omit_chunks, f"{name} lacks some of its chunks")

        pinned = manifest or [files[chunk] for chunk in chunks[name]]
        read = partial(_read, folder, array, pinned)
        return chunked_tensor(folder, array.shape, array.dtype.numpy_dtype, _chunk_shape(array), read)

    parameters = flax.parameters_of({name.removesuffix(".value"): leaf for name, leaf in leaves.items()})
    opened = {name: tensor(*leaf) if isinstance(leaf, tuple) else leaf for name, leaf in parameters.items()}
    return {name: leaf for name, leaf in opened.items() if isinstance(leaf, Tensor)}


def _store_of(folder: AnyPath) -> object:
    """TensorStore's description of a folder."""
    if isinstance(folder, Path):
        return {"driver": "file", "path": f"{folder.resolve()}/"}
    if folder.is_on_web:
        return {"driver": "http", "base_url": str(folder.fs.encode_url(f"{folder}/"))}
    return f"{folder}/"


@contextlib.contextmanager
def _secrets_hidden(folder: AnyPath) -> Iterator[None]:
    """TensorStore's errors quote the whole address."""
    try:
        yield
    except ValueError as error:
        if isinstance(folder, Path) or isinstance(error, LaunchError):
            raise
        raise ValueError(cause_of(error, folder.query)) from None


def _chunk_shape(array: Any) -> list[int]:
    """The shape of what is read at a time: whole chunks, and enough of them that tiny ones cost no time."""
    shape = list(array.chunk_layout.read_chunk.shape or ())
    grid = [ceil_div(size, chunk or 1) for size, chunk in zip(array.shape, shape, strict=True)]
    return [chunk * ceil_div(count, _MOST_READS_AN_AXIS) for chunk, count in zip(shape, grid, strict=True)]


def _read(folder: AnyPath, array: Any, pinned: list[PinnedFile], boxes: list[Box]) -> list[Any]:
    """The values in each box. TensorStore verifies the checksums that the store and the array's codecs have."""
    try:
        with damage_explained(folder), _secrets_hidden(folder):
            reads = [array[box].read() for box in boxes]
            return [read.result() for read in reads]
    finally:
        for file in pinned:
            file.require_unchanged()


def _files_under(folder: AnyPath, depth: int = 6) -> Iterator[str]:
    """The relative paths of a folder's files. TensorStore cannot list a web server's folders."""
    for child in folder.iterdir():
        if not child.is_dir():
            yield child.name
        elif depth:
            yield from (f"{child.name}/{name}" for name in _files_under(child, depth - 1))


def _keeps_chunks_of_zeros(folder: AnyPath) -> bool:
    if not (folder / "_METADATA").is_file():
        return False
    with (folder / "_METADATA").open("rb") as opened:
        return bool(json.load(opened).get("store_array_data_equal_to_fill_value"))


FORMAT = FolderFormat(recognises, read_headers, item_names=("params", "default", "state", "model"))

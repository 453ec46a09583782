"""Tells whether two runs have the same weights: cheaply from the files, or else from every value."""

import hashlib
import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from zlib_ng import zlib_ng

from launcher.checkpoints.adapters.adapter import Adapter
from launcher.checkpoints.containers import Checkpoint
from launcher.checkpoints.folders import HubFolder
from launcher.checkpoints.source import Source
from launcher.checkpoints.tensor import Tensor
from launcher.spec import ModelSpec

_TENSORS_AT_ONCE = 2


def files_digest(source: Source) -> str:
    """A digest of the very files, as in one bucket, shared file system or commit on the hub. Copies differ."""
    base = _checkpoint_digest(source.checkpoint)
    if source.adapter is None:
        return base
    return json_digest([base, _checkpoint_digest(source.adapter.checkpoint), source.adapter.config.arithmetic])


def _checkpoint_digest(checkpoint: Checkpoint) -> str:
    if isinstance(folder := checkpoint.folder, HubFolder):
        return json_digest([folder.repository.commit, folder.path_of(checkpoint.name)])
    checkpoint.tensors  # noqa: B018 - reading the headers pins the files
    # A local file's version has its inode, whatever path leads to it. A remote one's may be little more than a date.
    versions = []
    for path, file in checkpoint.files.items():
        name = path.name if isinstance(path, Path) else str(path)
        versions.append((name, file.version))
    return json_digest(sorted(versions))


def strong_version(source: Source) -> str | None:
    """A digest that any change to the weights' files would change, or None if their storage cannot promise that.

    Unlike `files_digest`, it sees an edit in the hub's cache, and two folders of shards that swap their names.
    """
    checkpoints = [source.checkpoint, source.adapter.checkpoint] if source.adapter else [source.checkpoint]
    versions = [_strong_versions(checkpoint) for checkpoint in checkpoints]
    if not all(versions):
        return None
    return json_digest([versions, source.adapter and source.adapter.config.arithmetic])


def _strong_versions(checkpoint: Checkpoint) -> dict[str, tuple[int, str]]:
    """The version of each of a checkpoint's files, or of none if any is weak."""
    checkpoint.tensors  # noqa: B018 - reading the headers pins the files
    files = checkpoint.files
    if not all(file.has_strong_version() for file in files.values()):
        return {}
    # A local file's version has its inode, so its folder may be moved.
    folders = [path.absolute().parent for path in files if isinstance(path, Path)]
    root = os.path.commonpath(folders) if folders else None
    versions = {}
    for path, file in files.items():
        name = os.path.relpath(path, root) if isinstance(path, Path) else str(path)
        versions[name] = file.version
    return versions


def values_digest(spec: ModelSpec, base: Mapping[str, Tensor], adapter: Adapter | None) -> str:
    """A digest of every weight, equal for copies of a checkpoint. Result files record it, so it must never change.

    It is of the base and the adapter apart, since the last bits of a merge differ between processors.
    """
    in_order = [base[name] for name in spec.tensors()]
    with ThreadPoolExecutor(_TENSORS_AT_ONCE) as pool:
        crcs = list(pool.map(_crc, in_order))
    if adapter is None:
        return json_digest(crcs)
    own = {name: _crc(tensor) for name, tensor in adapter.tensors.items()}
    return json_digest([crcs, own, adapter.config.arithmetic])


def _crc(tensor: Tensor) -> int:
    crc = 0
    for _, values in tensor.pieces():
        crc = zlib_ng.crc32(values.ravel("K").view(np.uint8).data, crc)  # as it lies in the file, which saves a copy
    return crc


def json_digest(value: object) -> str:
    """A value's digest. Unlike the cache's `fingerprint`, it goes into users' files, so it must never change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]

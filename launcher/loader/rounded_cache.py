"""Keeps weights that were rounded to integers, so that the next start maps them and reads no float.

An entry holds one process's shards: each array's blocks, then a JSON header, then that header's length.
"""

import json
import logging
import math
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from launcher.loader.placement import Placement
from launcher.loader.tree_structure import build_tree, describe_tree
from launcher.model.kernels import Kernels
from launcher.model.weights import Weights, linears_in
from launcher.runtime.process_group import ProcessGroup
from launcher.util.cache import fingerprint, source_digest
from launcher.util.large_cache import Bytes, LargeEntry, MappedEntry, NotStored, gigabytes_setting
from launcher.util.progress import Progress, Report
from launcher.util.sizes import round_up

log = logging.getLogger(__name__)

Loaded = tuple[Weights, Counter[str]]  # with the bytes of the matrices by type

_MOST_GIGABYTES = 64  # GPT-NeoX-20B takes 21 at int8
_ALIGNMENT = 128  # JAX copies an array that is not aligned to 64
_LENGTH_BYTES = 8


class RoundedCache:
    """The entry for one model at one precision. Every process of a run must call `load_or_round`."""

    def __init__(
        self, identity: str | None, precision: str, placement: Placement, kernels: Kernels, group: ProcessGroup
    ) -> None:
        """`identity` stands for the model before rounding. It is None if nothing would tell a change in its files."""
        self._placement = placement
        self._kernels = kernels
        self._group = group
        self._entry: LargeEntry | None = None
        most_bytes = gigabytes_setting("LAUNCH_WEIGHTS_CACHE_GB", _MOST_GIGABYTES)
        if most_bytes and identity is None:
            log.warning("the rounded weights are not cached: the checkpoint's files have no version to tell a change")
        elif most_bytes:
            shards = placement.shards, list(placement.own)
            source = source_digest(Path(__file__).parent.parent)
            key = fingerprint(identity, precision, shards, kernels.layout, source)
            self._entry = LargeEntry("weights", f"{precision}-{key}", most_bytes)

    def load_or_round(self, round_weights: Callable[[], Loaded], progress: Progress) -> Loaded:
        """The cached weights if every process has its part of one rounding, or else new ones, which it stores."""
        with progress("loading") as report:
            loaded = self._load(report)
        if loaded is None:
            # Two roundings may differ in their last bits, so each has a name, and their shards are never mixed.
            rounding = self._group.broadcast(uuid.uuid4().hex)
            loaded = round_weights()
            self._store(loaded, rounding)
        return loaded

    def _load(self, report: Report) -> Loaded | None:
        is_on_cpu = all(device.platform == "cpu" for own in self._placement.own.values() for device in own)
        mapped = self._entry.map(stays_resident=is_on_cpu) if self._entry else None
        header = _header_of(mapped) if mapped else {}
        roundings = self._group.gather(header.get("rounding"))
        if self._entry is None or mapped is None or len(set(roundings)) > 1:
            return None
        arrays = []
        for number, described in enumerate(header["arrays"], 1):
            arrays.append(self._place(mapped, described))
            mapped.release()
            report(number / len(header["arrays"]))
        weights: Weights = build_tree(header["structure"], arrays)
        for storage in {linear.storage for linear in linears_in(weights)}:
            self._kernels.prepare(storage)
        log.info("took the rounded weights from %s", self._entry.path)
        return weights, Counter(header["bytes_by_type"])

    def _place(self, mapped: MappedEntry, described: dict[str, Any]) -> object:
        """An array on the mesh. On the CPU its memory is the mapping's."""
        shape = described["shape"]
        offsets = dict(zip(self._placement.own, described["offsets"], strict=True))

        def block(shard: int) -> np.ndarray:
            return np.frombuffer(mapped.content, described["type"], math.prod(shape), offsets[shard]).reshape(shape)

        return self._placement.place(block)

    def _store(self, loaded: Loaded, rounding: str) -> None:
        if self._entry is None:
            return
        weights, bytes_by_type = loaded
        structure, arrays = describe_tree(weights)
        blocks = []
        described = []
        size = 0
        for array in arrays:
            offsets = []
            for block in self._own_blocks(array):
                blocks.append(block)
                offsets.append(size)
                size += round_up(block.nbytes, _ALIGNMENT)
            described.append({"type": array.dtype.name, "shape": blocks[-1].shape, "offsets": offsets})
        fields = {"rounding": rounding, "structure": structure, "arrays": described, "bytes_by_type": bytes_by_type}
        header = json.dumps(fields).encode()
        try:
            self._entry.write(_content(blocks, header), size + len(header) + _LENGTH_BYTES)
        except NotStored as reason:
            log.warning("the rounded weights are not cached in %s: %s", self._entry.path.parent, reason)
        else:
            log.info("stored the rounded weights in %s", self._entry.path)

    def _own_blocks(self, array: jax.Array) -> list[jax.Array]:
        """One replica's block of each of this process's shards, still on its device."""
        by_device = {each.device: each.data for each in array.addressable_shards}
        return [by_device[devices[0]] for devices in self._placement.own.values()]


def _content(blocks: list[jax.Array], header: bytes) -> Iterator[Bytes]:
    for block in blocks:
        # JAX keeps an array's copy on the host for as long as the array, so this reads a passing alias of it.
        alias = jax.make_array_from_single_device_arrays(block.shape, block.sharding, [block])
        yield np.asarray(alias).ravel().view(np.uint8).data
        yield bytes(-block.nbytes % _ALIGNMENT)
    yield header
    yield len(header).to_bytes(_LENGTH_BYTES, "little")


def _header_of(mapped: MappedEntry) -> dict[str, Any]:
    length = int.from_bytes(mapped.content[-_LENGTH_BYTES:], "little")
    return dict(json.loads(bytes(mapped.content[-_LENGTH_BYTES - length : -_LENGTH_BYTES])))

"""Puts weights on the mesh.

Each array is the devices' own blocks stacked along its first axis. So one sharding describes them all, whatever
layout the kernels keep inside a block.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from launcher.mesh.axes import MODEL

Tree = TypeVar("Tree")


class Placement:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.shards = mesh.shape[MODEL]
        self.own: dict[int, list[jax.Device]] = {}  # this process's devices, by their place on the model axis
        for (_, shard), device in np.ndenumerate(mesh.devices):
            if device.process_index == jax.process_index():
                self.own.setdefault(shard, []).append(device)

    def place(self, make: Callable[[int], Tree]) -> Tree:
        """Arrays on the mesh, from `make`'s blocks for each shard. On the CPU, replicas share a block's memory."""
        placed: Tree = jax.tree.map(self._stacked, *map(make, self.own))
        return placed

    def blocks(self, placed: Tree, shard: int) -> Tree:
        """One shard's blocks: the inverse of `place`. On the CPU it copies nothing."""

        def block(array: jax.Array) -> np.ndarray:
            return next(np.asarray(each.data) for each in array.addressable_shards if each.device in self.own[shard])

        blocks: Tree = jax.tree.map(block, placed)
        return blocks

    def _stacked(self, *blocks: np.ndarray) -> jax.Array:
        pairs = zip(blocks, self.own.values(), strict=True)
        placed = [jax.device_put(block, device, may_alias=True) for block, own in pairs for device in own]
        jax.block_until_ready(placed)  # or the host would run ahead, and hold every block that waits its turn
        shape = (self.shards * len(placed[0]), *placed[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(self._mesh, PartitionSpec(MODEL)), placed)

"""An estimate of one decoding step's time."""

import math
from dataclasses import dataclass

from launcher.devices.catalogue import Speed
from launcher.devices.device import Platform
from launcher.mesh.axes import shard_size
from launcher.mesh.memory import FLOAT32, Footprint

_LAUNCH_SECONDS = 2e-5  # for each device that a step is sent to


@dataclass(frozen=True)
class StepTime:
    """The parts of a decode step, in seconds. Memory traffic and arithmetic overlap; collectives do not."""

    memory_traffic: float
    arithmetic: float
    collectives: float

    @property
    def total(self) -> float:
        return max(self.memory_traffic, self.arithmetic) + self.collectives


def step_time(
    footprint: Footprint,
    speed: Speed,
    platform: Platform,
    *,
    rows: int,
    longest: int,
    shards: int,
    local_devices: int,
    across_hosts: bool,
) -> StepTime:
    """The time of a step with `rows` sequences on each replica, halfway to their longest."""
    spec = footprint.spec
    features = shard_size(spec, "heads", shards)
    hidden = shard_size(spec, "mlp", shards)
    vocab = shard_size(spec, "vocab", shards)
    attended = 0  # positions, over all layers
    for window, layers in footprint.windows.items():
        attended += layers * (longest // 2 if window is None else min(longest // 2, window))
    cached_values = 2 * rows * features * attended
    bytes_read = footprint.weights(shards) + footprint.cache_item_bytes(platform) * cached_values
    columns = spec.layers * (4 * features + 2 * hidden) + vocab
    products = rows * spec.width * columns + cached_values

    rate = speed.network_bytes if across_hosts else speed.link_bytes
    delay = speed.network_delay if across_hosts else speed.link_delay
    all_reduces = 1 + spec.layers * (1 if spec.parallel_block else 2)
    bytes_sent = FLOAT32 * rows * (2 * all_reduces * spec.width + spec.vocab_size) * (shards - 1) / shards
    latency = (all_reduces + 1) * delay * math.log2(shards)
    dispatch = _LAUNCH_SECONDS * (local_devices - 1)
    return StepTime(
        memory_traffic=bytes_read / speed.memory_bytes,
        arithmetic=2 * products / speed.flops,
        collectives=latency + bytes_sent / rate + dispatch,
    )

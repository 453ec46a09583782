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
    """In seconds. Reading and arithmetic overlap; collectives do not."""

    reading: float
    arithmetic: float
    collectives: float

    @property
    def total(self) -> float:
        return max(self.reading, self.arithmetic) + self.collectives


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
    """For `rows` sequences on each copy of the model, halfway to their longest."""
    spec = footprint.spec
    features, hidden, vocab = (shard_size(spec, axis, shards) for axis in ("heads", "mlp", "vocab"))
    in_view = sum(
        count * min(longest // 2, longest if size is None else size) for size, count in footprint.windows.items()
    )
    cached = 2 * rows * features * in_view
    products = rows * spec.width * (spec.layers * (4 * features + 2 * hidden) + vocab) + cached

    rate, delay = (speed.network_bytes, speed.network_delay) if across_hosts else (speed.link_bytes, speed.link_delay)
    sums = 1 + spec.layers * (1 if spec.parallel_block else 2)
    moved = FLOAT32 * rows * (2 * sums * spec.width + spec.vocab_size) * (shards - 1) / shards
    return StepTime(
        reading=(footprint.weights(shards) + footprint.cache_item_bytes(platform) * cached) / speed.memory_bytes,
        arithmetic=2 * products / speed.flops,
        collectives=(sums + 1) * delay * math.log2(shards) + moved / rate + _LAUNCH_SECONDS * (local_devices - 1),
    )

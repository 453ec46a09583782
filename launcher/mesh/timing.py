"""An estimate of one decoding step's time."""

import math
from dataclasses import dataclass

from launcher.devices.catalogue import Speed
from launcher.devices.device import Platform
from launcher.mesh.axes import shard_size
from launcher.mesh.memory import FLOAT32, Footprint
from launcher.storage import TERMS

_LAUNCH_SECONDS = 2e-5  # for each device that a step is sent to
_WIDENING_TRAFFIC = 5  # 2 bytes of a weight are read, then 4 are written and read again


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
    stored_type: str,
    shards: int,
    local_devices: int,
    across_hosts: bool,
) -> StepTime:
    """The time of a step with `rows` sequences on each replica, halfway to their longest.

    `stored_type` is that of the checkpoint's matrices, which `auto` keeps.
    """
    spec = footprint.spec
    features = shard_size(spec, "heads", shards)
    hidden = shard_size(spec, "mlp", shards)
    vocab = shard_size(spec, "vocab", shards)
    attended = 0  # positions, over all layers
    for window, layers in footprint.windows.items():
        attended += layers * (longest // 2 if window is None else min(longest // 2, window))
    cached_values = 2 * rows * features * attended
    dtype = _multiplied_type(footprint.precision, stored_type, speed)
    weight_bytes = footprint.weights(shards)
    if platform != "cpu" and dtype in TERMS and dtype not in speed.native_flops:
        weight_bytes *= _WIDENING_TRAFFIC
    bytes_read = weight_bytes + footprint.cache_item_bytes * cached_values
    columns = spec.layers * (4 * features + 2 * hidden) + vocab
    arithmetic = 2 * rows * spec.width * columns / _product_flops(footprint.precision, dtype, speed)
    arithmetic += 2 * cached_values / speed.float32_flops  # a decode step attends in float32

    rate = speed.network_bytes if across_hosts else speed.link_bytes
    delay = speed.network_delay if across_hosts else speed.link_delay
    all_reduces = 1 + spec.layers * (1 if spec.parallel_block else 2)
    bytes_sent = FLOAT32 * rows * (2 * all_reduces * spec.width + spec.vocab_size) * (shards - 1) / shards
    latency = (all_reduces + 1) * delay * math.log2(shards)
    dispatch = _LAUNCH_SECONDS * (local_devices - 1)
    return StepTime(
        memory_traffic=bytes_read / speed.memory_bytes,
        arithmetic=arithmetic,
        collectives=latency + bytes_sent / rate + dispatch,
    )


def _multiplied_type(precision: str, stored_type: str, speed: Speed) -> str:
    """The type in which the matrices meet their inputs. Integers are widened to the device's own."""
    if precision == "auto":
        return stored_type
    return precision if precision in TERMS else next(iter(speed.native_flops), "float32")


def _product_flops(precision: str, dtype: str, speed: Speed) -> float:
    """The useful operations a second. `auto` keeps float32 accuracy by multiplying several terms of each input."""
    if dtype not in speed.native_flops:
        return speed.float32_flops
    return speed.native_flops[dtype] / (TERMS[dtype] if precision == "auto" else 1)

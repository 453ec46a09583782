"""The `cores_per_replica` that mesh-transformer-jax accepts on given devices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.devices.device import Device
from launcher.mesh.memory import RUNTIME_BYTES, Footprint
from launcher.mesh.shapes import WorkShape

# device_sample.py and device_serve.py make the parameters and both of Adam's moments in float32 before they load.
_SCRIPT_BYTES_A_WEIGHT = 12
# resharding_example.py has no optimiser and casts early. It states a peak of 22.4 GB for 6.05 billion weights.
_LEAN_BYTES_A_WEIGHT = 3.7


@dataclass(frozen=True)
class Replicas:
    cores_per_replica: int
    tpu_size: int
    bytes_per_device: int  # for the scripts that read a config
    lean_bytes_per_device: int  # for one like resharding_example.py
    fits: bool


def derive_replicas(
    footprint: Footprint, batch: int, devices: Sequence[Device], legal: Sequence[int], saved_shards: int | None
) -> Replicas:
    """Its mesh has every device. The checkpoint's own count is kept if it can be, since another needs converting."""
    platform, free = devices[0].platform, min(device.free_bytes for device in devices)
    weights = sum(math.prod(tensor.shape) for tensor in footprint.spec.tensors().values())
    runtime, shape = RUNTIME_BYTES[platform], WorkShape(batch, footprint.spec.context)

    def option(shards: int) -> Replicas:
        sampling = footprint.memory(shape, shards, platform, scoring=True, runtime=runtime).total
        need = max(sampling, _SCRIPT_BYTES_A_WEIGHT * weights // shards + runtime)
        lean = max(sampling, int(_LEAN_BYTES_A_WEIGHT * weights / shards))
        return Replicas(shards, len(devices), need, lean, need <= free)

    options = [option(count) for count in legal if len(devices) % count == 0]
    return max(
        options,
        key=lambda each: (each.fits, each.fits and each.cores_per_replica == saved_shards, each.cores_per_replica),
    )

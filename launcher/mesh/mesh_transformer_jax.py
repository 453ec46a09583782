"""The `cores_per_replica` that mesh-transformer-jax accepts on given devices."""

from collections.abc import Sequence
from dataclasses import dataclass

from launcher.devices.device import Device
from launcher.mesh.memory import RUNTIME_BYTES, Footprint
from launcher.mesh.shapes import WorkShape


@dataclass(frozen=True)
class Replicas:
    cores_per_replica: int
    tpu_size: int
    bytes_per_device: int
    fits: bool


def derive_replicas(
    footprint: Footprint, batch: int, devices: Sequence[Device], legal: Sequence[int], saved_shards: int | None
) -> Replicas:
    """Its mesh has every device. The checkpoint's own count is kept if it can be, since another needs converting."""
    platform, free = devices[0].platform, min(device.free_bytes for device in devices)

    def option(shards: int) -> Replicas:
        shape = WorkShape(batch, footprint.spec.context)
        need = footprint.memory(shape, shards, platform, scoring=True, runtime=RUNTIME_BYTES[platform]).total
        return Replicas(shards, len(devices), need, need <= free)

    options = [option(count) for count in legal if len(devices) % count == 0]
    return max(
        options,
        key=lambda each: (each.fits, each.fits and each.cores_per_replica == saved_shards, each.cores_per_replica),
    )

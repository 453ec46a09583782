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
class MtjMesh:
    """A mesh of mesh-transformer-jax, as its config spells it."""

    cores_per_replica: int
    tpu_size: int
    bytes_per_device: int  # for the scripts that read a config
    lean_bytes_per_device: int  # for one like resharding_example.py
    fits: bool


def derive_mtj_mesh(
    footprint: Footprint, batch: int, devices: Sequence[Device], legal: Sequence[int], saved_shards: int | None
) -> MtjMesh:
    """A mesh of every device. It keeps the checkpoint's shard count if it can, since another needs converting."""
    platform = devices[0].platform
    free = min(device.free_bytes for device in devices)
    weights = sum(math.prod(tensor.shape) for tensor in footprint.spec.tensors().values())
    runtime = RUNTIME_BYTES[platform]
    shape = WorkShape.holding(batch, footprint.spec.context)

    def option(shards: int) -> MtjMesh:
        sampling = footprint.memory(shape, shards, platform, scoring=True, runtime=runtime).total
        need = max(sampling, _SCRIPT_BYTES_A_WEIGHT * weights // shards + runtime)
        lean = max(sampling, int(_LEAN_BYTES_A_WEIGHT * weights / shards))
        return MtjMesh(shards, len(devices), need, lean, need <= free)

    def merit(mesh: MtjMesh) -> tuple[bool, bool, int]:
        needs_no_conversion = mesh.fits and mesh.cores_per_replica == saved_shards
        return mesh.fits, needs_no_conversion, mesh.cores_per_replica

    options = [option(count) for count in legal if len(devices) % count == 0]
    return max(options, key=merit)

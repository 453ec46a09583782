"""TPU chips, from the PCI bus."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from launcher.devices.device import Device
from launcher.devices.sysroot import pci_devices, read

_GOOGLE = "0x1ae0"
_GIB = 1 << 30


@dataclass(frozen=True)
class TpuGeneration:
    kind: str  # JAX's device_kind
    devices_per_chip: int
    memory_bytes: int  # of each device
    uses_vfio: bool
    least_jax: tuple[int, ...] = ()  # the oldest JAX that we have seen list it, where ours may not


# By PCI device id. v2 and v3 share one, and differ in their subsystem.
GENERATIONS = {
    "0x0027 0x004e": TpuGeneration("TPU v2", 2, 8 * _GIB, uses_vfio=False),
    "0x0027": TpuGeneration("TPU v3", 2, 16 * _GIB, uses_vfio=False),
    "0x005e": TpuGeneration("TPU v4", 1, 32 * _GIB, uses_vfio=False),
    "0x0063": TpuGeneration("TPU v5 lite", 1, 16 * _GIB, uses_vfio=True),
    "0x0062": TpuGeneration("TPU v5", 1, 95 * _GIB, uses_vfio=True),
    "0x006f": TpuGeneration("TPU v6 lite", 1, 32 * _GIB, uses_vfio=True),
    "0x0076": TpuGeneration("TPU7x", 2, 96 * _GIB, uses_vfio=True),
    "0x0083": TpuGeneration("TPU8i", 2, 309 * 10**9 // 2, uses_vfio=True, least_jax=(0, 12)),
    "0x007c": TpuGeneration("TPU8t", 1, 231 * 10**9, uses_vfio=True, least_jax=(0, 12)),
}


@dataclass(frozen=True)
class TpuChip:
    generation: TpuGeneration
    node: str | None  # None if no driver has taken the chip


@dataclass(frozen=True)
class Tpus:
    chips: tuple[TpuChip, ...]
    visible: tuple[TpuChip, ...]
    bad_setting: str | None = None  # the variable that names chips which are not here, or which form no box

    @property
    def devices(self) -> tuple[Device, ...]:
        devices: list[Device] = []
        for chip in self.visible:
            memory = chip.generation.memory_bytes
            for _ in range(chip.generation.devices_per_chip):
                devices.append(Device("tpu", chip.generation.kind, memory, memory, index=len(devices)))
        return tuple(devices)


def find_tpus() -> Tpus:
    chips: list[TpuChip] = []
    for entry in pci_devices(_GOOGLE):
        part = read(entry / "device")
        subsystem = read(entry / "subsystem_device")
        generation = GENERATIONS.get(f"{part} {subsystem}") or GENERATIONS.get(part)
        if generation is None:
            continue
        node = _vfio_node(entry) if generation.uses_vfio else f"/dev/accel{len(chips)}"
        chips.append(TpuChip(generation, node))
    return _apply_settings(tuple(chips))


def chip_bounds_setting() -> str | None:
    """The name of the variable that bounds this process's chips, or None if none is set."""
    return _first_set("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS")


def bounds_size(text: str) -> int | None:
    """The number of chips or hosts in bounds such as 2,2,1, or None for other text."""
    if not re.fullmatch(r"[0-9]{1,4}(,[0-9]{1,4}){2,3}", text):
        return None
    return math.prod(int(side) for side in text.split(","))


def is_box(count: int, total: int) -> bool:
    """Whether the first `count` of a slice's `total` chips or devices are sure to fill a box of its grid.

    JAX lays a mesh only on a box, and collectives among other sets of chips have been seen to hang.
    """
    return count == total or (count.bit_count() == 1 and total % count == 0)


def _first_set(*names: str) -> str | None:
    return next((name for name in names if os.environ.get(name)), None)


def _vfio_node(entry: Path) -> str | None:
    group = entry / "iommu_group"
    return f"/dev/vfio/{group.readlink().name}" if group.is_symlink() else None


def _apply_settings(chips: tuple[TpuChip, ...]) -> Tpus:
    if listing := _first_set("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"):
        named = os.environ[listing].replace(" ", "").split(",")
        by_name = {str(index): chip for index, chip in enumerate(chips)}
        if len(set(named) & by_name.keys()) < len(named) or not is_box(len(named), len(chips)):
            return Tpus(chips, (), bad_setting=listing)
        return Tpus(chips, tuple(by_name[name] for name in named))
    if bounds := chip_bounds_setting():
        count = bounds_size(os.environ[bounds].replace(" ", ""))
        if not count or not is_box(count, len(chips)):
            return Tpus(chips, (), bad_setting=bounds)
        return Tpus(chips, chips[:count])
    return Tpus(chips, chips)

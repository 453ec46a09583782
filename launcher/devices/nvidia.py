"""NVIDIA cards, through NVML, which starts no CUDA context."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from launcher.devices.cpu import memory_limits
from launcher.devices.cuda_visibility import Card, visible_cards
from launcher.devices.device import Device
from launcher.devices.sysroot import pci_devices, read, system_path

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_NODES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")  # JAX tries CUDA only if one exists; the last is WSL2's


@dataclass(frozen=True)
class CudaWheel:
    name: str  # the extra of jax
    least_capability: tuple[int, int]
    least_driver: int


WHEELS = (CudaWheel("cuda13", (7, 5), 580), CudaWheel("cuda12", (5, 2), 525))


@dataclass(frozen=True)
class Nvidia:
    on_bus: int = 0
    has_nodes: bool = False
    driver: str = ""
    cards: tuple[Card, ...] = ()
    error: str | None = None  # NVML's

    @property
    def present(self) -> bool:
        return bool(self.on_bus or self.cards or self.error)

    @property
    def visible(self) -> tuple[Card, ...]:
        return visible_cards(self.cards, os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))

    @property
    def devices(self) -> tuple[Device, ...]:
        """The visible cards, less those that no JAX supports, such as an old one kept for the display."""
        return tuple(
            Device("cuda", card.name, card.memory_bytes, card.free_bytes, index)
            for index, card in enumerate(self.visible)
            if card.capability >= WHEELS[-1].least_capability
        )

    @property
    def suitable_wheels(self) -> list[CudaWheel]:
        """The CUDA wheels that suit the driver and every usable card, newest first."""
        capability = min((self.visible[device.index].capability for device in self.devices), default=(0, 0))
        major = int(self.driver.partition(".")[0] or 0)
        return [wheel for wheel in WHEELS if capability >= wheel.least_capability and major >= wheel.least_driver]


def find_nvidia() -> Nvidia:
    on_bus = sum(read(entry / "class").startswith(_DISPLAY_CLASS) for entry in pci_devices(_NVIDIA))
    found = Nvidia(on_bus, has_nodes=any(system_path(node).exists() for node in _NODES))
    if not found.has_nodes:
        return found
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        # WSL2 has its node whoever made the card, so only NVIDIA's own nodes prove that there is one.
        is_nvidia = any(system_path(node).exists() for node in _NODES[:-1])
        if isinstance(error, nvml.NVMLError_LibraryNotFound) and not is_nvidia:
            return found
        return replace(found, error=str(error))
    try:
        count = nvml.nvmlDeviceGetCount()
        handles = [_optional(nvml, nvml.nvmlDeviceGetHandleByIndex, index) for index in range(count)]
        cards = tuple(_read_card(nvml, handle) for handle in handles if handle is not None)
        return replace(found, driver=nvml.nvmlSystemGetDriverVersion(), cards=cards)
    except nvml.NVMLError as error:
        return replace(found, error=str(error))
    finally:
        nvml.nvmlShutdown()


def _optional(nvml: Any, query: Callable[..., Any], *arguments: Any) -> Any:
    """A query's answer, or None for what this card or driver lacks, or this container may not see."""
    try:
        return query(*arguments)
    except (
        nvml.NVMLError_NotSupported,
        nvml.NVMLError_NoPermission,
        nvml.NVMLError_NotFound,
        nvml.NVMLError_FunctionNotFound,
    ):
        return None


def _read_card(nvml: Any, handle: Any) -> Card:
    mode = _optional(nvml, nvml.nvmlDeviceGetComputeMode, handle)
    cores = _optional(nvml, nvml.nvmlDeviceGetNumGpuCores, handle) or 0
    clock = _optional(nvml, nvml.nvmlDeviceGetMaxClockInfo, handle, nvml.NVML_CLOCK_SM) or 0
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    card = Card(
        **_read_identity_and_use(nvml, handle),
        capability=(major, minor),
        speed=cores * clock,
        exclusive=mode == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        prohibited=mode == nvml.NVML_COMPUTEMODE_PROHIBITED,
    )
    mig = _optional(nvml, nvml.nvmlDeviceGetMigMode, handle)
    if not mig or mig[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        return card
    instances = []
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        part = _optional(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index)
        if part is not None:
            path = f"{nvml.nvmlDeviceGetGpuInstanceId(part)}/{nvml.nvmlDeviceGetComputeInstanceId(part)}"
            instances.append(replace(card, **_read_identity_and_use(nvml, part), mig_path=f"MIG-{card.uuid}/{path}"))
    return replace(card, instances=tuple(instances))


def _read_identity_and_use(nvml: Any, handle: Any) -> dict[str, Any]:
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
        total = memory.total
        free = memory.free
    except nvml.NVMLError_NoPermission:  # the parent of MIG instances, in a container
        total = free = 0
    except nvml.NVMLError_NotSupported:  # a card that shares the machine's memory
        total, free = memory_limits()
    running = _optional(nvml, nvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
    return {
        "name": nvml.nvmlDeviceGetName(handle),
        "uuid": nvml.nvmlDeviceGetUUID(handle),
        "memory_bytes": total,
        "free_bytes": free,
        "users": tuple((user.pid, user.usedGpuMemory) for user in running if user.pid != os.getpid()),
    }

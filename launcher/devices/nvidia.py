"""NVIDIA's driver and cards, and the CUDA wheels that suit them."""

import os
from dataclasses import dataclass, replace

from launcher.devices.cuda_visibility import Card, visible_cards
from launcher.devices.device import Device
from launcher.devices.nvml import optional, read_cards
from launcher.devices.sysroot import pci_devices, read, system_path

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_NODES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")  # JAX tries CUDA only if one exists; the last is WSL2's


@dataclass(frozen=True)
class CudaWheel:
    major: int
    least_capability: tuple[int, int]
    least_driver: int

    @property
    def name(self) -> str:
        """The extra of jax."""
        return f"cuda{self.major}"


WHEELS = (CudaWheel(13, (7, 5), 580), CudaWheel(12, (5, 2), 525))


@dataclass(frozen=True)
class Nvidia:
    on_bus: int = 0
    has_nodes: bool = False
    driver: str = ""
    cuda_major: int = 0  # of the libcuda that loads, which a forward-compatibility package makes newer than the driver
    cards: tuple[Card, ...] = ()
    failures: tuple[str, ...] = ()  # a line for each card that does not answer
    error: str | None = None  # NVML's

    @property
    def present(self) -> bool:
        return bool(self.on_bus or self.cards or self.failures or self.error)

    @property
    def visible(self) -> tuple[Card, ...]:
        return visible_cards(self.cards, os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))

    @property
    def devices(self) -> tuple[Device, ...]:
        """The visible cards, less those that no JAX supports, such as an old one kept for the display."""
        return tuple(
            Device("cuda", card.name, card.memory_bytes, card.free_bytes, index, uuid=card.uuid)
            for index, card in enumerate(self.visible)
            if card.capability >= WHEELS[-1].least_capability
        )

    @property
    def suitable_wheels(self) -> list[CudaWheel]:
        """The CUDA wheels that suit the driver and every usable card, newest first."""
        capability = min((self.visible[device.index].capability for device in self.devices), default=(0, 0))
        return [wheel for wheel in WHEELS if capability >= wheel.least_capability and self._drives(wheel)]

    def _drives(self, wheel: CudaWheel) -> bool:
        branch = int(self.driver.partition(".")[0] or 0)
        return branch >= wheel.least_driver or self.cuda_major >= wheel.major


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
        cards, failures = read_cards(nvml)
        driver = optional(nvml, nvml.nvmlSystemGetDriverVersion) or ""
        library_version = optional(nvml, nvml.nvmlSystemGetCudaDriverVersion_v2) or 0  # 12040 is CUDA 12.4
        return replace(found, driver=driver, cuda_major=library_version // 1000, cards=cards, failures=failures)
    except nvml.NVMLError as error:
        return replace(found, error=str(error))
    finally:
        nvml.nvmlShutdown()

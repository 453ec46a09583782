"""One look at the machine. Each part is read on first use, so a fault in one stays in that one."""

from functools import cached_property

from launcher.devices.amd import Amd, find_amd
from launcher.devices.cluster import Cluster, find_cluster
from launcher.devices.cpu import cpu_devices
from launcher.devices.device import Backend, Device
from launcher.devices.nvidia import Nvidia, find_nvidia
from launcher.devices.packages import rocm_plugins
from launcher.devices.processes import Openers, find_openers
from launcher.devices.tpu import Tpus, find_tpus
from launcher.devices.tpu_lock import TpuLock, inspect_lock


class Host:
    @cached_property
    def tpus(self) -> Tpus:
        return find_tpus()

    @cached_property
    def tpu_lock(self) -> TpuLock:
        return inspect_lock()

    @cached_property
    def tpu_users(self) -> Openers:
        return find_openers(chip.node for chip in self.tpus.visible if chip.node)

    @cached_property
    def nvidia(self) -> Nvidia:
        return find_nvidia()

    @cached_property
    def amd(self) -> Amd:
        return find_amd()

    @cached_property
    def cluster(self) -> Cluster | None:
        return find_cluster()

    @cached_property
    def accelerators(self) -> tuple[Backend, ...]:
        """The backends whose hardware is here, working or not, best first."""
        found: dict[Backend, object] = {"tpu": self.tpus.chips, "cuda": self.nvidia.present, "rocm": self.amd.cards}
        return tuple(backend for backend, present in found.items() if present)

    def devices_of(self, backend: Backend) -> tuple[Device, ...]:
        match backend:
            case "tpu":
                return self.tpus.devices
            case "cuda":
                return self.nvidia.devices
            case "rocm":
                return self.amd.devices if rocm_plugins() else ()
            case "cpu":
                return cpu_devices()

    @cached_property
    def devices(self) -> tuple[Device, ...]:
        """The devices that JAX should show by default."""
        for backend in self.accelerators:
            if devices := self.devices_of(backend):
                return devices
        return cpu_devices()

    def jax_extra(self) -> str:
        """The extra of jax that suits the hardware, if any. Never ROCm's, which most AMD graphics cannot use."""
        if self.tpus.chips:
            return "tpu"
        wheels = self.nvidia.suitable_wheels
        return wheels[0].name if wheels else ""

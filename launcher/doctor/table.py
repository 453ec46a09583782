"""The named checks of the machine. `doctor` prints them all, and a run starts with those of its backend."""

from collections.abc import Callable

from launcher.devices.device import Backend
from launcher.devices.host import Host
from launcher.doctor import gpu, software, tpu
from launcher.doctor.result import Result

_ACCELERATORS: tuple[Backend, ...] = ("tpu", "cuda", "rocm")

# Each check, and the backends whose runs it can stop. The order puts the likeliest cause first.
MACHINE_CHECKS: dict[str, tuple[Callable[[Host], Result | None], tuple[Backend, ...]]] = {
    "versions": (software.check_versions, ("cpu", *_ACCELERATORS)),
    "cpu": (software.check_cpu, ()),
    "apple": (software.check_apple, ()),
    "tpu-lock": (tpu.check_tpu_lock, ("tpu",)),
    "tpu-users": (tpu.check_tpu_users, ("tpu",)),
    "tpu": (tpu.check_tpu, ("tpu",)),
    "tpu-runtime": (tpu.check_tpu_runtime, ("tpu",)),
    "tpu-logs": (tpu.check_tpu_logs, ()),
    "tpu-huge-pages": (tpu.check_tpu_huge_pages, ()),
    "gpu": (gpu.check_gpu, ("cuda",)),
    "gpu-users": (gpu.check_gpu_users, ("cuda",)),
    "gpu-plugin": (gpu.check_gpu_plugin, ("cuda",)),
    "gpu-libraries": (gpu.check_gpu_libraries, ("cuda",)),
    "amd": (gpu.check_amd, ("rocm",)),
    "jax-platforms": (software.check_platform_settings, _ACCELERATORS),
    "environment": (software.check_leftover_settings, ("cuda", "rocm")),
    "cluster": (software.check_cluster, ()),
    "cache": (software.check_cache, ()),
    "disk": (software.check_disk, ()),
}

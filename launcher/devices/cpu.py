"""The cores and memory that this process is allowed, which a container may limit."""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from launcher.devices.device import Device
from launcher.devices.memory_cap import memory_caps
from launcher.devices.sysroot import read, system_path
from launcher.errors import InputError, brief
from launcher.util.sizes import ceil_div

_MOST_THREADS = 1024


def usable_cores() -> int:
    """LAUNCH_THREADS, or else the cores within our affinity mask and cgroup quotas."""
    if asked := os.environ.get("LAUNCH_THREADS"):
        if not (asked.isdecimal() and 1 <= int(asked) <= _MOST_THREADS):
            raise InputError(f"LAUNCH_THREADS is {brief(asked)}. Set it to 1 to {_MOST_THREADS}, or unset it.")
        return int(asked)
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):  # macOS has none
        cores = len(os.sched_getaffinity(0))
    for group in _cgroups("cpu"):
        words = read(group / "cpu.max") or f"{read(group / 'cpu.cfs_quota_us')} {read(group / 'cpu.cfs_period_us')}"
        if quota := re.fullmatch(r"(\d+) ([1-9]\d*)", words):
            cores = min(cores, ceil_div(int(quota[1]), int(quota[2])))
    return max(1, cores)


def cpu_devices(count: int = 1) -> tuple[Device, ...]:
    """The CPU as `count` virtual devices, which share the machine's memory."""
    total, free = memory_limits()
    name = _cpu_fact("model name") or f"{platform.machine()} CPU"
    return tuple(Device("cpu", name, total // count, free // count, index) for index in range(count))


def instruction_set() -> str | None:
    """The best vector instructions that the kernels use, or None for an x86 with none of them."""
    flags = (_cpu_fact("flags") or _cpu_fact("Features")).split()
    names = {"avx512f": "AVX-512", "avx2": "AVX2", "asimd": "NEON"}
    if not flags:  # macOS has no /proc
        return "NEON" if platform.machine() in ("arm64", "aarch64") else platform.machine()
    return next((name for flag, name in names.items() if flag in flags), None)


def _cpu_fact(key: str) -> str:
    match = re.search(rf"^{key}\s*: (.+)", read(system_path("/proc/cpuinfo")), re.MULTILINE)
    return match[1].strip() if match else ""


def memory_limits() -> tuple[int, int]:
    """The total and free bytes within every limit. File pages count as free, since the kernel gives them up."""
    total, free = _machine_memory()
    for group in _cgroups("memory"):
        limit = read(group / "memory.max") or read(group / "memory.limit_in_bytes")
        if limit.isdecimal():
            total = min(total, int(limit))
            free = min(free, int(limit) - _held_bytes(group))
    for cap in memory_caps():
        total = min(total, cap.size)
        free = min(free, cap.free_bytes())
    return total, max(0, min(free, total))


def _machine_memory() -> tuple[int, int]:
    """The machine's total and free bytes."""
    meminfo = read(system_path("/proc/meminfo"))
    kib = dict(re.findall(r"^(MemTotal|MemAvailable):\s*(\d+) kB", meminfo, re.MULTILINE))
    if "MemTotal" in kib:
        total = 1024 * int(kib["MemTotal"])
        free = 1024 * int(kib.get("MemAvailable", kib["MemTotal"]))
        return total, free
    import psutil  # slow to import, and blind to LAUNCH_SYSROOT, so only where there is no /proc

    memory = psutil.virtual_memory()
    return memory.total, memory.available


def _held_bytes(group: Path) -> int:
    """The memory of a control group that the kernel cannot take back."""
    sizes = re.findall(r"^(?:anon|shmem|total_rss|total_shmem) (\d+)", read(group / "memory.stat"), re.MULTILINE)
    return sum(int(size) for size in sizes)


def _cgroups(controller: str) -> Iterator[Path]:
    """Our control group and each above it, in versions 1 and 2: any of them may hold the tightest limit."""
    memberships = read(system_path("/proc/self/cgroup")) or "0::/"
    for line in memberships.splitlines():
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers:  # version 2 has one tree for all
            mounts = {""}
        elif controller in controllers.split(","):
            mounts = {controllers, controller}
        else:
            continue
        own = Path(path.lstrip("/"))
        for mount in mounts:
            for group in (own, *own.parents):
                yield system_path("/sys/fs/cgroup") / mount / group

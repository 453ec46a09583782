"""The cores and memory that this process is allowed, which a container may limit."""

import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from launcher.devices.device import Device
from launcher.devices.memory_cap import memory_caps
from launcher.devices.sysroot import read, system_path
from launcher.errors import InputError, brief

_MOST_THREADS = 1024


def usable_cores() -> int:
    if asked := os.environ.get("LAUNCH_THREADS"):
        if not (asked.isdecimal() and 1 <= int(asked) <= _MOST_THREADS):
            raise InputError(f"LAUNCH_THREADS is {brief(asked)}. Set it to 1 to {_MOST_THREADS}, or unset it.")
        return int(asked)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        words = read(group / "cpu.max") or f"{read(group / 'cpu.cfs_quota_us')} {read(group / 'cpu.cfs_period_us')}"
        if quota := re.fullmatch(r"(\d+) ([1-9]\d*)", words):
            cores = min(cores, math.ceil(int(quota[1]) / int(quota[2])))
    return max(1, cores)


def cpu_devices(count: int = 1) -> tuple[Device, ...]:
    """Virtual devices share the machine's memory."""
    total, free = memory_limits()
    name = _cpu_fact("model name") or f"{platform.machine()} CPU"
    return tuple(Device("cpu", name, total // count, free // count, index) for index in range(count))


def instruction_set() -> str | None:
    """The best that the kernels use, or None for an x86 with none of them."""
    flags = (_cpu_fact("flags") or _cpu_fact("Features")).split()
    names = {"avx512f": "AVX-512", "avx2": "AVX2", "asimd": "NEON"}
    if not flags:  # macOS has no /proc
        return "NEON" if platform.machine() in ("arm64", "aarch64") else platform.machine()
    return next((name for flag, name in names.items() if flag in flags), None)


def _cpu_fact(key: str) -> str:
    match = re.search(rf"^{key}\s*: (.+)", read(system_path("/proc/cpuinfo")), re.MULTILINE)
    return match[1].strip() if match else ""


def memory_limits() -> tuple[int, int]:
    """Total and free bytes. File pages count as free, since the kernel gives them up."""
    sizes = dict(re.findall(r"^(MemTotal|MemAvailable):\s*(\d+) kB", read(system_path("/proc/meminfo")), re.MULTILINE))
    if "MemTotal" in sizes:
        total, free = 1024 * int(sizes["MemTotal"]), 1024 * int(sizes.get("MemAvailable", sizes["MemTotal"]))
    else:
        import psutil

        total, free = psutil.virtual_memory()[:2]
    for group in _cgroups("memory"):
        limit = read(group / "memory.max") or read(group / "memory.limit_in_bytes")
        if limit.isdecimal():
            held = re.findall(r"^(?:anon|shmem|total_rss|total_shmem) (\d+)", read(group / "memory.stat"), re.MULTILINE)
            total, free = min(total, int(limit)), min(free, int(limit) - sum(map(int, held)))
    for cap in memory_caps():
        total, free = min(total, cap.size), min(free, cap.free_bytes())
    return total, max(0, min(free, total))


def _cgroups(controller: str) -> Iterator[Path]:
    """Our control group and each above it, in versions 1 and 2: any of them may hold the tightest limit."""
    for line in (read(system_path("/proc/self/cgroup")) or "0::/").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            for mount in {controllers, controller} if controllers else {""}:
                for group in (relative, *relative.parents):
                    yield system_path("/sys/fs/cgroup") / mount / group

"""Checks of the installed packages, the environment and the disk."""

import os
import platform
import shlex
import shutil
import sys
from pathlib import Path

from packaging.specifiers import SpecifierSet

from launcher.devices.cpu import instruction_set, usable_cores
from launcher.devices.host import Host
from launcher.devices.packages import installed, requirement_of
from launcher.doctor.result import ACCEPT_THE_CPU, Result
from launcher.util.cache import cache_folder, cache_root
from launcher.util.commands import pip
from launcher.util.sizes import format_bytes

_TESTED_JAX = SpecifierSet(">=0.10.2,<0.13")
_PROXIES = ("http_proxy", "https_proxy", "grpc_proxy")
_ROOMY_DISK = 2 * 10**9


def install_jax(extra: str) -> str:
    """Pinned to the JAX that is here, so that its parts stay in step."""
    return pip("install", f"jax[{extra}]=={installed('jax')}" if extra else f"jax=={installed('jax')}")


def check_versions(_host: Host) -> Result:
    versions = {name: installed(name) for name in ("jax", "jaxlib", "numba", "llvmlite", "tokenizers")}
    if missing := [name for name, version in versions.items() if version is None]:
        return Result("fail", f"not installed: {', '.join(missing)}", pip("install", *missing))
    for owner, part in (("jax", "jaxlib"), ("numba", "llvmlite")):
        if str(versions[part]) not in (wanted := requirement_of(owner, part)):
            summary = f"{owner} {versions[owner]} needs {part}{wanted}, but {versions[part]} is installed"
            return Result("fail", summary, pip("install", f"{part}{wanted}"))
    if str(versions["tokenizers"]) not in SpecifierSet("<1", prereleases=True):
        summary = f"tokenizers {versions['tokenizers']} has another interface than the 0.x that launch uses"
        return Result("fail", summary, pip("install", "tokenizers<1"))
    if not _TESTED_JAX.contains(str(versions["jax"]), prereleases=True):
        summary = f"jax {versions['jax']} is outside the versions that launch is tested with, {_TESTED_JAX}"
        return Result("warn", summary, pip("install", f"jax{_TESTED_JAX}"))
    return Result("ok", f"Python {platform.python_version()}, jax {versions['jax']}, numba {versions['numba']}")


def check_cpu(host: Host) -> Result:
    (cpu,), vectors, cores = host.devices_of("cpu"), instruction_set(), usable_cores()
    facts = {"cores": cores, "instruction_set": vectors}
    summary = (
        f"{cpu.kind}: {cores} usable {'core' if cores == 1 else 'cores'}, {vectors or 'no AVX2'}, "
        f"{format_bytes(cpu.free_bytes)} free of {format_bytes(cpu.memory_bytes)}"
    )
    if vectors is None:
        return Result("warn", summary, "# this is slow: in a virtual machine, choose the CPU type 'host'", facts=facts)
    return Result("ok", summary, facts=facts)


def check_apple(_host: Host) -> Result | None:
    if sys.platform == "darwin":
        return Result("warn", "JAX cannot use a Mac's GPU, so models run on the CPU", ACCEPT_THE_CPU)
    return None


def check_platform_settings(host: Host) -> Result:
    """Settings that send JAX elsewhere without a word."""
    wanted = host.devices[0].backend
    for name in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
        value = os.environ.get(name)
        setting, fix = f"{name}={shlex.quote(value or '')}", f"unset {name}"
        if value == "" and wanted == "tpu" and name == "JAX_PLATFORMS":
            return Result("warn", f"{setting} lets other JAX programs fall to the CPU when the TPU is busy", fix)
        if not value:
            continue
        if name == "JAX_PLATFORMS" and "gpu" in value.split(","):
            return Result(
                "warn", f"{setting} demands every GPU maker's plugin at once, so other JAX programs fail", fix
            )
        first = value.split(",")[0].strip()
        if first in (wanted, host.devices[0].platform):
            continue
        if wanted != "cpu":
            return Result("fail", f"{setting} keeps JAX off the {host.devices[0].kind}", fix)
        return Result("warn", f"{setting} asks for a device that this machine does not show", fix)
    return Result("ok", "nothing steers JAX to another platform")


def check_leftover_settings(host: Host) -> Result:
    problems: dict[str, str] = {}
    if os.environ.get("XLA_CLIENT_MEM_FRACTION") and os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION"):
        problems["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "is set beside XLA_CLIENT_MEM_FRACTION, which JAX refuses on a GPU"
    fatal = bool(problems) and host.devices[0].platform == "gpu"
    if "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", ""):
        problems["XLA_FLAGS"] = "splits the CPU into virtual devices"
    if os.environ.get("JAX_NUM_CPU_DEVICES", "1") != "1":
        problems["JAX_NUM_CPU_DEVICES"] = "splits the CPU into virtual devices"
    if os.environ.get("LAUNCH_KERNELS"):
        problems["LAUNCH_KERNELS"] = "can turn the fast CPU kernels off"
    if not problems:
        return Result("ok", "no leftover settings")
    summary = "\n".join(f"{name} {problem}" for name, problem in problems.items())
    return Result("fail" if fatal else "warn", summary, f"unset {' '.join(problems)}")


def check_cluster(host: Host) -> Result | None:
    cluster = host.cluster
    if cluster is None:
        return None
    place = "a process" if cluster.process_id is None else f"process {cluster.process_id}"
    summary = f"{place} of {cluster.processes} in this {cluster.kind}"
    if cluster.processes > 1 and (proxies := [name for name in os.environ if name.lower().endswith(_PROXIES)]):
        return Result(
            "warn", f"{summary}\nA proxy can keep the processes from joining.", f"unset {shlex.join(proxies)}"
        )
    return Result("ok", summary)


def check_cache(_host: Host) -> Result:
    root = cache_root()
    if all((folder := cache_folder(name)) and os.access(folder, os.W_OK) for name in ("kernels", "programs")):
        return Result("ok", f"compiled code is kept in {root}")
    summary = f"{root} is not a folder that you alone can write, so every run compiles again"
    return Result("warn", summary, 'export LAUNCH_CACHE_DIR="$(mktemp -d)"  # or any folder of your own')


def check_disk(_host: Host) -> Result:
    from huggingface_hub.constants import HF_HUB_CACHE

    places = {"HF_HOME": ("downloads", Path(HF_HUB_CACHE)), "LAUNCH_CACHE_DIR": ("compiled code", cache_root())}
    free = {}
    for variable, (use, path) in places.items():
        free[use] = shutil.disk_usage(next(filter(os.path.exists, (path, *path.absolute().parents)))).free
        if free[use] < _ROOMY_DISK:
            summary = f"only {format_bytes(free[use])} is free for {use}, in {path}"
            return Result("warn", summary, f"# free some space, or point {variable} at a larger disk")
    return Result("ok", f"{format_bytes(free['downloads'])} is free for downloads, in {HF_HUB_CACHE}")

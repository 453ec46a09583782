"""Checks of NVIDIA and AMD cards, their drivers and JAX's plugins for them."""

import os
import shlex
from collections.abc import Iterable
from pathlib import Path

from packaging.version import Version

from launcher.devices.amd import VISIBILITY_SETTINGS
from launcher.devices.cuda_visibility import Card
from launcher.devices.device import summarize
from launcher.devices.host import Host
from launcher.devices.nvidia import WHEELS
from launcher.devices.packages import cuda_plugins, installed, rocm_plugins
from launcher.devices.processes import describe_process
from launcher.devices.sysroot import system_path
from launcher.doctor.result import ACCEPT_THE_CPU, IF_YOURS, Result
from launcher.doctor.software import install_jax
from launcher.util.commands import pip
from launcher.util.sizes import format_bytes

_NO_CARDS_ON_PURPOSE = ("", "-1", "none", "nodevfiles")  # the last is Slurm's, for a job without GPUs
_CUDA_LIBRARIES = (
    "cudart",
    "cublas",
    "cublasLt",
    "cudnn",
    "cusparse",
    "cusolver",
    "cufft",
    "nccl",
    "nvJitLink",
    "cupti",
)


def check_gpu(host: Host) -> Result | None:
    """A card that JAX can never use, or that the user hid, is a warning. One that is broken is a failure."""
    nvidia, setting = host.nvidia, os.environ.get("CUDA_VISIBLE_DEVICES")
    if not nvidia.present:
        return None
    hidden = f"CUDA_VISIBLE_DEVICES={shlex.quote(setting or '')} hides every NVIDIA card"
    if setting is not None and setting.strip().lower() in _NO_CARDS_ON_PURPOSE:
        return Result("warn", hidden, "unset CUDA_VISIBLE_DEVICES")
    if not nvidia.has_nodes:
        return Result(
            "fail",
            "an NVIDIA card is on the bus, but there is no /dev/nvidiactl, so JAX would take the CPU",
            "nvidia-smi  # on the host, makes the nodes if the driver is installed. A container needs --gpus all",
        )
    if nvidia.error or not nvidia.cards:
        summary = f"the NVIDIA driver does not work: {nvidia.error or 'it lists no card'}"
        return Result("fail", summary, "nvidia-smi  # if this fails too, reinstall the driver and restart the machine")
    if not nvidia.visible:
        if setting is None:
            return Result("fail", "MIG is on, but there is no instance", "sudo nvidia-smi mig -lgip  # then -cgi ID -C")
        return Result("fail", f"{hidden}: it must list each once, by index or UUID", "unset CUDA_VISIBLE_DEVICES")
    if not nvidia.devices:
        card, least = nvidia.visible[0], WHEELS[-1].least_capability
        summary = f"JAX cannot use the {card.name}: its compute capability is {_dotted(card.capability)}"
        return Result("warn", f"{summary}, under {_dotted(least)}", ACCEPT_THE_CPU)
    if not nvidia.suitable_wheels:
        summary = f"the NVIDIA driver {nvidia.driver} is too old: JAX needs {WHEELS[-1].least_driver} or later"
        return Result("fail", summary, "# upgrade the driver, as your distribution describes")
    lines = [
        f"gpu:{index} {card.name}, compute capability {_dotted(card.capability)}, "
        f"{format_bytes(card.free_bytes)} free of {format_bytes(card.memory_bytes)}"
        for index, card in enumerate(nvidia.visible)
    ]
    return Result("ok", "\n".join([f"{summarize(nvidia.devices)}, driver {nvidia.driver}", *lines]))


def check_gpu_plugin(host: Host) -> Result | None:
    suitable, plugins = [wheel.name for wheel in host.nvidia.suitable_wheels], cuda_plugins()
    if not suitable:
        return None
    if not plugins:
        return Result("fail", "JAX's CUDA plugin is not installed, so JAX would take the CPU", install_jax(suitable[0]))
    present = [wheel.name for wheel in WHEELS if f"jax-{wheel.name}-plugin" in plugins]
    usable = next((name for name in present if name in suitable), None)
    if surplus := [package for package in plugins if f"-{usable}-" not in package]:
        cause = f"clashes with jax-{usable}-plugin" if usable else "does not suit this card or driver, or is incomplete"
        fix = f"{pip('uninstall', '-y', *surplus)} && {install_jax(usable or suitable[0])}"
        return Result("warn" if usable else "fail", f"{surplus[0]} {cause}", fix)
    jaxlib = installed("jaxlib") or "0"
    for package, version in plugins.items():
        if Version(version).release != Version(jaxlib).release:
            summary = f"{package} {version} is not compatible with the installed jaxlib {jaxlib}"
            return Result("fail", summary, install_jax(present[0]))
    return Result("ok", f"jax-{usable}-plugin {jaxlib}")


def check_gpu_libraries(host: Host) -> Result | None:
    """Only a warning, since the other copies may well be new enough: the `jax` check finds out."""
    if not (host.nvidia.devices and (installed("nvidia-cublas") or installed("nvidia-cublas-cu12"))):
        return None
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        if "site-packages" not in folder and any(any(Path(folder).glob(f"lib{name}.so*")) for name in _CUDA_LIBRARIES):
            summary = f"LD_LIBRARY_PATH puts the CUDA libraries in {folder} ahead of JAX's own"
            return Result("warn", summary, "unset LD_LIBRARY_PATH")
    return Result("ok", "JAX's own CUDA libraries come first")


def check_gpu_users(host: Host) -> Result | None:
    cards = [host.nvidia.visible[device.index] for device in host.nvidia.devices]
    if not cards:
        return None
    if not any(map(is_available, cards)):
        return unavailable(cards)
    if shared := [card for card in cards if card.users or card.prohibited]:
        return Result("warn", describe_users(shared), "nvidia-smi  # launch takes only what is free")
    return Result("ok", "no other process is using the cards")


def is_available(card: Card) -> bool:
    return not (card.prohibited or (card.exclusive and card.users))


def unavailable(cards: list[Card]) -> Result:
    """Why these cards, none of which `is_available`, cannot be had."""
    users = [describe_process(pid) for card in cards for pid, _ in card.users]
    if not users:
        return Result("fail", describe_users(cards), "sudo nvidia-smi -c DEFAULT")
    fix = users[0].end_command + IF_YOURS
    return Result("fail", f"the card admits one process at a time\n{describe_users(cards)}", fix, busy=True)


def describe_users(cards: Iterable[Card]) -> str:
    lines = []
    for card in cards:
        lines += [f"the {card.name} is in compute mode Prohibited"] * card.prohibited
        for pid, used in card.users:
            lines.append(
                f"{format_bytes(used) if used else 'part'} of the {card.name} is held by {describe_process(pid)}"
            )
    return "\n".join(lines)


def check_amd(host: Host) -> Result | None:
    amd, plugins = host.amd, rocm_plugins()
    if not amd.cards:
        return None
    if not plugins:
        summary = f"JAX cannot use the {summarize(amd.cards)} without a ROCm plugin"
        return Result("warn", summary, f"{install_jax('rocm7-local')}  # if ROCm 7 supports the card and is installed")
    if not amd.devices:
        names = [name for name in VISIBILITY_SETTINGS if name in os.environ]
        on_purpose = any(os.environ[name].strip().lower() in _NO_CARDS_ON_PURPOSE for name in names)
        return Result(
            "warn" if on_purpose else "fail", f"{' with '.join(names)} hides every AMD card", f"unset {' '.join(names)}"
        )
    if not os.access(system_path("/dev/kfd"), os.R_OK | os.W_OK):
        fix = 'sudo usermod -aG render,video "$USER"  # then log in again. A container needs --device /dev/kfd'
        return Result("fail", "cannot open /dev/kfd, so JAX would take the CPU", fix)
    return Result("ok", f"{summarize(amd.devices)}, {', '.join(map(' '.join, plugins.items()))}")


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"

"""NVIDIA's device nodes, driver and cards."""

import os
import shlex

from launcher.devices.device import summarize
from launcher.devices.host import Host
from launcher.devices.nvidia import WHEELS
from launcher.doctor.cards import NO_CARDS_ON_PURPOSE
from launcher.doctor.fixes import ACCEPT_THE_CPU
from launcher.doctor.result import Result
from launcher.util.sizes import format_bytes


def check(host: Host) -> Result | None:
    """A card that JAX can never use, or that the user hid, is a warning. One that is broken is a failure."""
    nvidia = host.nvidia
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not nvidia.present:
        return None
    hidden = f"CUDA_VISIBLE_DEVICES={shlex.quote(setting or '')} hides every NVIDIA card"
    if setting is not None and setting.strip().lower() in NO_CARDS_ON_PURPOSE:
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
        card = nvidia.visible[0]
        least = WHEELS[-1].least_capability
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


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"

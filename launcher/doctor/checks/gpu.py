"""NVIDIA's device nodes, driver and cards."""

import os
import shlex
from collections.abc import Sequence

from launcher.devices.cuda_visibility import Card
from launcher.devices.device import by_kind, summarize
from launcher.devices.host import Host
from launcher.devices.nvidia import WHEELS, Nvidia
from launcher.devices.slurm import is_job_without_gpus
from launcher.doctor.cards import NO_CARDS_ON_PURPOSE, NO_GPU_IN_JOB
from launcher.doctor.fixes import ACCEPT_THE_CPU
from launcher.doctor.result import Result
from launcher.util.sizes import format_bytes


def check(host: Host) -> Result | None:
    """A card that JAX can never use, or that the user hid, is a warning. One that is broken is a failure."""
    nvidia = host.nvidia
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not nvidia.present:
        return None
    if not nvidia.visible and is_job_without_gpus():  # Slurm closes the cards to it, which looks like a broken driver
        return NO_GPU_IN_JOB
    hidden = f"CUDA_VISIBLE_DEVICES={shlex.quote(setting or '')} hides every NVIDIA card"
    if setting is not None and setting.strip().lower() in NO_CARDS_ON_PURPOSE:
        return Result("warn", hidden, "unset CUDA_VISIBLE_DEVICES")
    if not nvidia.has_nodes:
        return Result(
            "fail",
            "an NVIDIA card is on the bus, but there is no /dev/nvidiactl, so JAX would take the CPU",
            "nvidia-smi  # on the host, makes the nodes if the driver is installed. A container needs --gpus all",
        )
    if nvidia.failures and not nvidia.visible:
        summary = "\n".join([*nvidia.failures, *([hidden] if nvidia.cards else [])])
        return Result("fail", summary, _around_failures(nvidia.cards))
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
        return Result(
            "fail", summary, "# upgrade the driver; or, for a data-centre card, put cuda-compat on LD_LIBRARY_PATH"
        )
    if nvidia.failures and not (setting or "").startswith(("GPU-", "MIG-")):
        headline = f"{'; '.join(nvidia.failures)}. Going on with {summarize(nvidia.devices)}"
        return Result("warn", "\n".join([headline, *_details(nvidia)]), _around_failures(nvidia.visible))
    headline = f"{summarize(nvidia.devices)}, driver {nvidia.driver}"
    return Result("ok", "\n".join([headline, *_details(nvidia), *nvidia.failures]))


def _around_failures(working: Sequence[Card]) -> str:
    """The fix for a failed card. CUDA does not count it, so the others' numbers are no longer nvidia-smi's."""
    if not working:
        return "# restart the machine. If the card fails again, check its power and its seat"
    uuids = shlex.quote(",".join(card.uuid for card in working))
    return f"export CUDA_VISIBLE_DEVICES={uuids}  # until a restart brings the card back"


def _details(nvidia: Nvidia) -> list[str]:
    lines = [
        f"gpu:{index} {card.name}, compute capability {_dotted(card.capability)}, "
        f"{format_bytes(card.free_bytes)} free of {format_bytes(card.memory_bytes)}"
        for index, card in enumerate(nvidia.visible)
    ]
    if len(by_kind(nvidia.devices)) > 1:
        lines.append("a run takes cards of one kind, since XLA runs a program on only one")
    return lines


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"

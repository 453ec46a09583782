"""Hardware that need not be here, by name, and the speeds that the planner assumes for each kind of device."""

import re
from dataclasses import dataclass

from launcher.devices.device import Device
from launcher.devices.tpu import GENERATIONS
from launcher.errors import InputError, brief

_MOST_DEVICES = 4096


@dataclass(frozen=True)
class Speed:
    """Makers' round figures, which only rank meshes. Rates are a second."""

    memory_bytes: float
    flops: float  # at float32 accuracy, which takes a TPU six passes
    link_bytes: float  # to another device of the host
    link_delay: float  # seconds for one hop of a collective
    network_bytes: float = 5e9
    network_delay: float = 50e-6


def _tpu(memory_bytes: float, bfloat16_flops: float) -> Speed:
    return Speed(memory_bytes, bfloat16_flops / 6, 5e10, 3e-6, 5e10, 4e-6)  # a slice's hosts share the chips' links


def _gpu(memory_bytes: float, flops: float, nvlink: bool = False) -> Speed:
    return Speed(memory_bytes, flops, *((1.5e11, 8e-6) if nvlink else (1e10, 15e-6)))


# By the name in --devices: the kind, its speed, how many of the name's count make a device, and devices a host.
_TPUS = {
    "v2": ("TPU v2", _tpu(358e9, 23e12), 1, 8),
    "v3": ("TPU v3", _tpu(412e9, 70e12), 1, 8),
    "v4": ("TPU v4", _tpu(1230e9, 275e12), 2, 4),
    "v5e": ("TPU v5 lite", _tpu(820e9, 197e12), 1, 4),
    "v5p": ("TPU v5", _tpu(2460e9, 459e12), 2, 4),
    "v6e": ("TPU v6 lite", _tpu(1640e9, 920e12), 1, 4),
    "7x": ("TPU7x", _tpu(3700e9, 1155e12), 1, 8),
}
# The GiB of the usual model, and its speed.
_GPUS = {
    "t4": (15, _gpu(320e9, 8e12)),
    "v100": (16, _gpu(900e9, 15e12, nvlink=True)),
    "l4": (22, _gpu(300e9, 30e12)),
    "a10": (22, _gpu(600e9, 31e12)),
    "rtx3090": (24, _gpu(936e9, 35e12)),
    "rtx4090": (24, _gpu(1008e9, 82e12)),
    "a100": (40, _gpu(1555e9, 19e12, nvlink=True)),
    "h100": (79, _gpu(3350e9, 67e12, nvlink=True)),
    "h200": (139, _gpu(4800e9, 67e12, nvlink=True)),
}
_OTHERS = {"cpu": Speed(30e9, 200e9, 5e9, 50e-6, 1e9, 200e-6), "gpu": _gpu(400e9, 10e12), "tpu": _TPUS["7x"][1]}


def speed_of(device: Device) -> Speed:
    words = device.kind.lower().replace("rtx ", "rtx").replace("-", " ").split()
    known = [speed for kind, speed, *_ in _TPUS.values() if kind == device.kind]
    known += [speed for name, (_, speed) in _GPUS.items() if name in words]
    return known[0] if known else _OTHERS[device.platform]


def named_hardware(text: str) -> tuple[Device, ...] | None:
    """The devices of tpu-v3-8, h100:4, a100-80GiB:2 or gpu-6GiB:1; None for a name of another form."""
    word = text.lower().replace(" ", "").replace("v5litepod", "v5e")
    if tpu := re.fullmatch(rf"(?:tpu-?)?({'|'.join(_TPUS)})-([0-9]{{1,5}})", word):
        kind, _, counted, per_host = _TPUS[tpu[1]]
        count = _checked_count(text, int(tpu[2]) / counted)
        memory = next(each.memory_bytes for each in GENERATIONS.values() if each.kind == kind)
        per_host = 8 if tpu[1].endswith("e") and count <= 8 else per_host
        return tuple(Device("tpu", kind, memory, memory, index, index // per_host) for index in range(count))
    gpu = re.fullmatch(
        rf"({'|'.join(_GPUS)}|gpu)(?:-([0-9]{{1,4}}(?:\.[0-9]{{1,3}})?)(gib|gb))?(?::([0-9]{{1,5}}))?", word
    )
    if not gpu or (gpu[1] == "gpu" and not gpu[2]):
        return None
    memory = int(float(gpu[2]) * {"gib": 2**30, "gb": 10**9}[gpu[3]]) if gpu[2] else _GPUS[gpu[1]][0] << 30
    count = _checked_count(text, int(gpu[4] or 1))
    return tuple(Device("cuda", gpu[1].upper(), memory, memory, index, index // 8) for index in range(count))


def _checked_count(text: str, count: float) -> int:
    if not (1 <= count <= _MOST_DEVICES and count == int(count)):
        raise InputError(
            f"--devices {brief(text)} is {count:g} devices, but it must be 1 to {_MOST_DEVICES} whole ones."
        )
    return int(count)

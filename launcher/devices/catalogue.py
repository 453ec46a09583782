"""Hardware that need not be here, by name, and the speeds that the planner assumes for each kind of device."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from launcher.devices.device import Device
from launcher.devices.tpu import GENERATIONS
from launcher.errors import InputError, Option, brief

_MOST_DEVICES = 4096


@dataclass(frozen=True)
class Speed:
    """A device's speeds, from makers' round figures, which only rank meshes. Rates are a second."""

    memory_bytes: float
    float32_flops: float  # at float32 accuracy, which takes a TPU six passes
    native_flops: Mapping[str, float]  # for each 16-bit type that it multiplies: dense, with sums in float32
    link_bytes: float  # to another device of the host
    link_delay: float  # seconds for one hop of a collective
    network_bytes: float = 5e9
    network_delay: float = 50e-6


@dataclass(frozen=True)
class _TpuModel:
    kind: str
    speed: Speed
    cores_per_device: int  # as the number in a slice's name counts them
    devices_per_host: int


@dataclass(frozen=True)
class _GpuModel:
    gib: int  # of the usual model
    speed: Speed


def _tpu(memory_bytes: float, bfloat16_flops: float) -> Speed:
    links = 5e10, 3e-6
    between_hosts = 5e10, 4e-6  # a slice's hosts share the chips' links
    return Speed(memory_bytes, bfloat16_flops / 6, {"bfloat16": bfloat16_flops}, *links, *between_hosts)


def _gpu(
    memory_bytes: float, float32_flops: float, tensor_flops: float, *, nvlink: bool = False, bfloat16: bool = True
) -> Speed:
    native_flops = dict.fromkeys(["bfloat16", "float16"] if bfloat16 else ["float16"], tensor_flops)
    if nvlink:
        return Speed(memory_bytes, float32_flops, native_flops, link_bytes=1.5e11, link_delay=8e-6)
    return Speed(memory_bytes, float32_flops, native_flops, link_bytes=1e10, link_delay=15e-6)


# By their names in the `devices` option.
_TPUS = {
    "v2": _TpuModel("TPU v2", _tpu(358e9, 23e12), 1, 8),
    "v3": _TpuModel("TPU v3", _tpu(412e9, 70e12), 1, 8),
    "v4": _TpuModel("TPU v4", _tpu(1230e9, 275e12), 2, 4),
    "v5e": _TpuModel("TPU v5 lite", _tpu(820e9, 197e12), 1, 4),
    "v5p": _TpuModel("TPU v5", _tpu(2460e9, 459e12), 2, 4),
    "v6e": _TpuModel("TPU v6 lite", _tpu(1640e9, 920e12), 1, 4),
    "7x": _TpuModel("TPU7x", _tpu(3700e9, 1155e12), 1, 8),
}
_GPUS = {
    "t4": _GpuModel(15, _gpu(320e9, 8e12, 65e12, bfloat16=False)),
    "v100": _GpuModel(16, _gpu(900e9, 15e12, 125e12, nvlink=True, bfloat16=False)),
    "l4": _GpuModel(22, _gpu(300e9, 30e12, 121e12)),
    "a10": _GpuModel(22, _gpu(600e9, 31e12, 125e12)),
    "rtx3090": _GpuModel(24, _gpu(936e9, 35e12, 71e12)),
    "rtx4090": _GpuModel(24, _gpu(1008e9, 82e12, 165e12)),
    "a100": _GpuModel(40, _gpu(1555e9, 19e12, 312e12, nvlink=True)),
    "h100": _GpuModel(79, _gpu(3350e9, 67e12, 989e12, nvlink=True)),
    "h200": _GpuModel(139, _gpu(4800e9, 67e12, 989e12, nvlink=True)),
}
_OTHERS = {
    "cpu": Speed(30e9, 200e9, {}, 5e9, 50e-6, 1e9, 200e-6),
    "gpu": _gpu(400e9, 10e12, 40e12),
    "tpu": _TPUS["7x"].speed,
}

_TPU_NAME = rf"(?:tpu-?)?(?P<model>{'|'.join(_TPUS)})-(?P<cores>[0-9]{{1,5}})"
_SIZE = r"-(?P<size>[0-9]{1,4}(?:\.[0-9]{1,3})?)(?P<unit>gib|gb)"
_GPU_NAME = rf"(?P<model>{'|'.join(_GPUS)}|gpu)(?:{_SIZE})?(?::(?P<count>[0-9]{{1,5}}))?"
_CPU_NAME = rf"cpu{_SIZE}"
_UNITS = {"gib": 2**30, "gb": 10**9}
_GPUS_PER_HOST = 8
_DEVICES_IN_A_CUBE = 64  # large slices are made of cubes of 4 x 4 x 4 chips

KNOWN_HARDWARE = (
    f"the cards {', '.join(_GPUS)}, as in h100:4 or a100-80GiB:2\n"
    "  any other card by its memory, as in gpu-48GiB:2\n"
    f"  the TPUs {', '.join(_TPUS)}, as in tpu-v3-8\n"
    "  a CPU by its memory, as in cpu-16GiB"
)


def speed_of(device: Device) -> Speed:
    for tpu in _TPUS.values():
        if tpu.kind == device.kind:
            return tpu.speed
    words = device.kind.lower().replace("rtx ", "rtx").replace("-", " ").split()
    for name, gpu in _GPUS.items():
        if name in words:
            return gpu.speed
    return _OTHERS[device.platform]


def named_hardware(text: str) -> tuple[Device, ...] | None:
    """The devices of tpu-v3-8, h100:4, a100-80GiB:2, gpu-6GiB:1 or cpu-16GiB; None for a name of another form."""
    word = text.lower().replace(" ", "").replace("v5litepod", "v5e")
    if name := re.fullmatch(_TPU_NAME, word):
        return _tpu_slice(text, name)
    if name := re.fullmatch(_GPU_NAME, word):
        return _cards(text, name)
    if name := re.fullmatch(_CPU_NAME, word):
        memory = _memory_bytes(text, name)
        return (Device("cpu", "CPU", memory, memory),)
    return None


def _tpu_slice(text: str, name: re.Match[str]) -> tuple[Device, ...]:
    model = _TPUS[name["model"]]
    count = _checked_count(text, int(name["cores"]) / model.cores_per_device)
    if count.bit_count() > 1 and count % _DEVICES_IN_A_CUBE:
        rule = f"a slice has 1, 2, 4, 8, ... or a multiple of {_DEVICES_IN_A_CUBE}"
        raise InputError(Option("devices"), f" {brief(text)} is {count} devices, but {rule}.")
    memory = next(each.memory_bytes for each in GENERATIONS.values() if each.kind == model.kind)
    is_single_host = name["model"] in ("v5e", "v6e") and count <= 8
    per_host = count if is_single_host else model.devices_per_host
    return tuple(Device("tpu", model.kind, memory, memory, index, index // per_host) for index in range(count))


def _cards(text: str, name: re.Match[str]) -> tuple[Device, ...] | None:
    if name["size"]:
        memory = _memory_bytes(text, name)
    elif name["model"] in _GPUS:
        memory = _GPUS[name["model"]].gib << 30
    else:  # plain gpu and gpu:1 mean this machine's cards
        return None
    count = _checked_count(text, int(name["count"] or 1))
    kind = name["model"].upper()
    return tuple(Device("cuda", kind, memory, memory, index, index // _GPUS_PER_HOST) for index in range(count))


def _memory_bytes(text: str, name: re.Match[str]) -> int:
    memory = int(float(name["size"]) * _UNITS[name["unit"]])
    if not memory:
        raise InputError(Option("devices"), f" {brief(text)} has no memory. Give a size above 0.")
    return memory


def _checked_count(text: str, count: float) -> int:
    if not (1 <= count <= _MOST_DEVICES and count == int(count)):
        rule = f"it must be 1 to {_MOST_DEVICES} whole ones"
        raise InputError(Option("devices"), f" {brief(text)} is {count:g} devices, but {rule}.")
    return int(count)

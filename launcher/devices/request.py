"""The `devices` option."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.devices.device import Platform
from launcher.errors import InputError, Option, brief

_MOST_VIRTUAL_DEVICES = 256
_TENSORFLOW_NAME = re.compile(r"/?(?:device:)?(?P<platform>cpu|gpu):(?P<index>[0-9]{1,3})")


@dataclass(frozen=True)
class DeviceRequest:
    platform: Platform | None = None  # None takes an accelerator if there is one
    cpu_count: int = 1
    gpu_indices: tuple[int, ...] | None = None  # among the visible cards

    @classmethod
    def parse(cls, text: str) -> "DeviceRequest":
        if request := cls.recognise(text):
            return request
        raise InputError(
            Option("devices"),
            f" {brief(text)} names no devices. Use auto, cpu, cpu:N (1 to {_MOST_VIRTUAL_DEVICES} virtual devices), "
            "gpu, gpu:0,1 (each card once; or 0,1 or device:GPU:0) or tpu. `launch plan` also takes tpu-v3-8, "
            "h100:4, gpu-6GiB:1 or cpu-16GiB.",
        )

    @classmethod
    def recognise(cls, text: str) -> "DeviceRequest | None":
        """The request that a text makes, or None if it names none of this machine's devices."""
        words = re.sub(r"\s*:\s*", ":", str(text).lower()).replace(",", " ").split()
        listed = ",".join(words)
        simple = {"auto": cls(), "cpu": cls("cpu"), "gpu": cls("gpu"), "tpu": cls("tpu")}
        if listed in simple:
            return simple[listed]
        if virtual := re.fullmatch(r"cpu:([0-9]{1,3})", listed):  # a count, unlike TensorFlow's device:CPU:0
            count = int(virtual[1])
            return cls("cpu", cpu_count=count) if 1 <= count <= _MOST_VIRTUAL_DEVICES else None
        if cards := re.fullmatch(r"(?:gpu:)?([0-9]{1,3}(?:,[0-9]{1,3})*)", listed):
            indices = tuple(int(number) for number in cards[1].split(","))
            return cls("gpu", gpu_indices=indices) if len(set(indices)) == len(indices) else None
        return cls.from_tensorflow(words)

    @classmethod
    def from_tensorflow(cls, names: Sequence[str]) -> "DeviceRequest | None":
        """The request for devices such as device:GPU:0, as gpt-neo names them, or None for other names."""
        indices = []
        for name in names:
            device = _TENSORFLOW_NAME.fullmatch(name.lower())
            if device is None:
                return None
            if device["platform"] == "gpu":
                indices.append(int(device["index"]))
        if indices:
            return cls("gpu", gpu_indices=tuple(dict.fromkeys(indices)))  # gpt-neo may put two shards on a card
        return cls("cpu") if names else None

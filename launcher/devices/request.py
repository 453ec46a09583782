"""The `devices` option."""

import re
from dataclasses import dataclass

from launcher.devices.device import Platform
from launcher.errors import InputError, Option, brief

_MOST_VIRTUAL_DEVICES = 256


@dataclass(frozen=True)
class DeviceRequest:
    platform: Platform | None = None  # None takes an accelerator if there is one
    cpu_count: int = 1
    gpu_indices: tuple[int, ...] | None = None  # among the visible cards

    @classmethod
    def parse(cls, text: str) -> "DeviceRequest":
        word = str(text).lower().replace(" ", "")
        simple = {"auto": cls(), "cpu": cls("cpu"), "gpu": cls("gpu"), "tpu": cls("tpu")}
        if word in simple:
            return simple[word]
        _, _, numbers = word.partition(":")
        if re.fullmatch(r"cpu:[0-9]{1,3}", word) and 1 <= int(numbers) <= _MOST_VIRTUAL_DEVICES:
            return cls("cpu", cpu_count=int(numbers))
        if re.fullmatch(r"gpu:[0-9]{1,3}(,[0-9]{1,3})*", word):
            indices = tuple(int(number) for number in numbers.split(","))
            if len(set(indices)) == len(indices):
                return cls("gpu", gpu_indices=indices)
        raise InputError(
            Option("devices"),
            f" {brief(text)} names no devices. Use auto, cpu, cpu:N (1 to {_MOST_VIRTUAL_DEVICES} virtual "
            "devices), gpu, gpu:0,1 (each card once) or tpu. `launch plan` also takes tpu-v3-8, h100:4 or gpu-6GiB:1.",
        )

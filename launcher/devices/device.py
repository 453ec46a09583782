"""One device, as JAX should show it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Platform = Literal["cpu", "gpu", "tpu"]
Backend = Literal["cpu", "cuda", "rocm", "tpu"]  # JAX's own names

_SHARED_BELOW = 0.9  # of a device's memory


@dataclass(frozen=True)
class Device:
    backend: Backend
    kind: str
    memory_bytes: int
    free_bytes: int
    index: int = 0  # among the visible devices of its backend
    host: int = 0
    uuid: str = ""  # a card's, the same in every process that sees it

    @property
    def platform(self) -> Platform:
        return "gpu" if self.backend in ("cuda", "rocm") else self.backend

    @property
    def is_shared(self) -> bool:
        """Whether so little of its memory is free that it is someone else's too."""
        return self.free_bytes < _SHARED_BELOW * self.memory_bytes


def by_kind(devices: Iterable[Device]) -> dict[str, list[Device]]:
    """The devices of each kind. XLA runs a program only on cards of the name that it was compiled for."""
    groups: dict[str, list[Device]] = {}
    for device in devices:
        groups.setdefault(device.kind, []).append(device)
    return groups


def summarize(devices: Iterable[Device]) -> str:
    """The kinds of some devices with their counts, as in "4 x TPU v4"."""
    counts = Counter(device.kind for device in devices)
    return ", ".join(kind if count == 1 else f"{count} x {kind}" for kind, count in counts.items())

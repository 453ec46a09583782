"""The types that a weight matrix can be kept in."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Storage:
    name: str
    bits: int
    group: int = 0  # for integers: how many consecutive inputs of one output share a bfloat16 scale

    @property
    def bytes_per_weight(self) -> float:
        return self.bits / 8 + (2 / self.group if self.group else 0)

    @property
    def lowest(self) -> int:
        """The lowest integer, which a group's largest weight takes."""
        return -(1 << self.bits - 1)

    @property
    def highest(self) -> int:
        return -self.lowest - 1


STORAGES = {
    storage.name: storage
    for storage in (
        Storage("float32", 32),
        Storage("bfloat16", 16),
        Storage("float16", 16),
        Storage("int8", 8, group=64),
        Storage("int4", 4, group=32),
    )
}
INT8 = STORAGES["int8"]
INT4 = STORAGES["int4"]
HALF_TYPES = ("bfloat16", "float16")
TERMS = {"bfloat16": 3, "float16": 2}  # how many numbers of each 16-bit type hold a float32, to 24 and to 22 bits
PRECISIONS = ("auto", "float16", "bfloat16", "int8", "int4")  # from the most exact


def asked_storage(precision: str, axes: Sequence[str]) -> Storage | None:
    """None keeps a matrix exact. As integers, a vocabulary takes 8 bits and the few positions are spared."""
    storage = STORAGES.get(precision)
    if storage and storage.group:
        return {"vocab": INT8, "position": None}.get(axes[1], storage)
    return storage

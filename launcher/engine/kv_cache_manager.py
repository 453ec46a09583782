"""What each slot of the cache holds, and how much of that a new prompt can use."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from launcher.mesh.shapes import WorkShape

_WORTH_A_COPY = 32  # tokens: reading fewer again is as quick as copying a slot


@dataclass(eq=False)
class Slot:
    replica: int
    index: int
    tokens: list[int] = field(default_factory=list)  # those whose keys and values it holds
    written: int = 0  # one past the furthest position written, by a wrong guess too


class KVCacheManager:
    def __init__(self, shape: WorkShape, replicas: int, windows: Iterable[int | None]) -> None:
        self._replicas = [[Slot(replica, index) for index in range(shape.slots)] for replica in range(replicas)]
        self._free = [list(slots) for slots in self._replicas]  # idle longest first
        self._rings = {(window, shape.cache_length(window)) for window in windows if window}

    @property
    def free(self) -> int:
        return sum(map(len, self._free))

    def take(self, prefix: list[int]) -> Slot:
        """The free slot whose text this mostly continues, or else the least busy replica's longest idle one."""
        idle = max(self._free, key=len)[0]
        own = max((slot for free in self._free for slot in free), key=lambda slot: self._shared(slot, prefix))
        slot = own if self._shared(own, prefix) >= max(_WORTH_A_COPY, len(own.tokens) // 2) else idle
        self._free[slot.replica].remove(slot)
        return slot

    def release(self, slot: Slot) -> None:
        self._free[slot.replica].append(slot)

    def start(self, slot: Slot, prefix: list[int]) -> Slot:
        """Leaves in `slot.tokens` the part of `prefix` that is cached. Returns the slot that has it."""
        best = max(self._replicas[slot.replica], key=lambda other: self._shared(other, prefix))
        source = best if self._shared(best, prefix) >= self._shared(slot, prefix) + _WORTH_A_COPY else slot
        shared = self._shared(source, prefix)
        slot.tokens, slot.written = prefix[:shared], source.written if shared else 0
        return source

    def _shared(self, slot: Slot, prefix: list[int]) -> int:
        differing = (
            index for index, (ours, theirs) in enumerate(zip(slot.tokens, prefix, strict=False)) if ours != theirs
        )
        count = next(differing, min(len(slot.tokens), len(prefix)))
        # A local layer's ring may since have lost the window that ends there.
        return count if all(slot.written - length <= max(0, count - window) for window, length in self._rings) else 0

"""The ladder of shapes that get compiled. Work is rounded up to the next step."""

from dataclasses import dataclass

from launcher.util.sizes import round_up

CACHE_BLOCK = 64  # the CPU kernels read the cache in blocks of this many positions, or features of a value
_SMALLEST_CAPACITY = 128
_PREFILL_ROWS = 256


@dataclass(frozen=True)
class Work:
    """What a run has to do."""

    sequences: int
    longest: int  # the most tokens that a sequence reaches
    scoring: bool = False  # whether every prompt token needs logits


@dataclass(frozen=True)
class WorkShape:
    """What one replica of the model works on at a time."""

    slots: int  # sequences in flight
    capacity: int  # positions that each can reach

    @classmethod
    def for_work(cls, sequences: int, most_slots: int, longest: int, context: int) -> "WorkShape":
        """The smallest shape for this work: 1, 4, 16, ... slots of 128, 256, 512, ... positions, up to the limits."""
        slots = 1
        while slots < sequences:
            slots *= 4
        capacity = _SMALLEST_CAPACITY
        while capacity < longest:
            capacity *= 2
        return cls(min(slots, most_slots), min(capacity, round_up(context, CACHE_BLOCK)))

    @property
    def prefill_rows(self) -> int:
        """The tokens in a prefill step. A decode step has one row a slot."""
        return max(_PREFILL_ROWS, 2 * self.slots)

    def cache_length(self, window: int | None) -> int:
        """The positions in a layer's cache. A local layer's is a ring of its window and one step's new tokens."""
        if window is None:
            return self.capacity
        if window == 0:
            return 0
        return min(self.capacity, round_up(window + self.prefill_rows, CACHE_BLOCK))

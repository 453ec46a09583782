"""The ladders of sizes that get compiled. Work is rounded up to the next step of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from launcher.spec import ModelSpec
from launcher.util.sizes import ceil_div, round_up

PAGE = 64  # tokens in a page of the key-value cache
LOOKAHEAD = 16  # the most positions that one dispatch of decode steps, or of draft tokens, adds
PREFILL_ROWS = 256  # enough to keep a CPU busy
ACCELERATOR_PREFILL_ROWS = 2048
FEWEST_PREFILL_ROWS = 64
LOGIT_ROWS = 256  # that are scored at once. All of a large step's logits would outweigh a small model.
_SMALLEST_CAPACITY = 128
_SMALLEST_TILE = 64


def ladder(needed: int, first: int, factor: int, last: int) -> int:
    """The least of first, first * factor, first * factor ** 2, ... that holds `needed`, or `last` if that is less."""
    size = first
    while size < needed:
        size *= factor
    return min(size, last)


def decode_rows(needed: int, most: int) -> int:
    """The rows of a decode step: 1, 8, 64, 128, ... Up to 64, a step's time is that of reading the weights."""
    return ladder(needed, 1, 8, most) if needed <= 64 else ladder(needed, 128, 2, most)


def cache_windows(spec: ModelSpec) -> tuple[int | None, ...]:
    """The window of each kind of attention layer. The layers of a kind use the same page numbers."""
    return tuple(dict.fromkeys(window for window in spec.windows if window != 0))


def first_page_in_view(position: int, window: int | None) -> int:
    """The index of the oldest page that a position sees."""
    return 0 if window is None else max(0, position - window + 1) // PAGE


def pages_spanned(tokens: int) -> int:
    """The most pages that this many consecutive tokens can touch."""
    return ceil_div(tokens - 1, PAGE) + 1


@dataclass(frozen=True)
class Work:
    """What a run has to do."""

    sequences: int
    longest: int  # the most tokens that a sequence reaches
    scoring: bool = False  # whether every prompt token needs logits
    beams: int = 1  # the rows that each sequence takes, all on one replica


@dataclass(frozen=True)
class WorkShape:
    """The limits of one replica's engine."""

    max_seqs: int  # sequences in flight
    capacity: int  # positions that each can reach
    pages: int  # in a global layer's cache, for all of them. It must hold one at its longest.
    prefill_rows: int = PREFILL_ROWS  # the most tokens in a step

    @classmethod
    def holding(cls, sequences: int, longest: int, prefill_rows: int = PREFILL_ROWS) -> "WorkShape":
        """The shape in which all of these sequences can reach their full length at once."""
        capacity = round_up(longest, PAGE)
        return cls(sequences, capacity, sequences * capacity // PAGE, max(prefill_rows, 2 * sequences))

    @classmethod
    def for_work(cls, sequences: int, most_seqs: int, longest: int, context: int, prefill_rows: int) -> "WorkShape":
        """The smallest shape for this work: 1, 4, 16, ... sequences of 128, 256, 512, ... positions."""
        max_seqs = ladder(sequences, 1, 4, most_seqs)
        capacity = ladder(longest, _SMALLEST_CAPACITY, 2, context)
        all_tokens = max_seqs * capacity
        return cls.holding(max_seqs, capacity, ladder(all_tokens, PREFILL_ROWS, 2, prefill_rows))

    @property
    def pages_per_seq(self) -> int:
        return self.capacity // PAGE

    def pool_pages(self, window: int | None) -> int:
        """The pages in a layer's cache. A local layer needs only each sequence's window and one step's tokens."""
        if window is None:
            return self.pages
        if window == 0:
            return 0
        return min(self.pages, self.max_seqs * pages_spanned(window + LOOKAHEAD) + ceil_div(self.prefill_rows, PAGE))

    def sequences_at_once(self, longest: int) -> int:
        """How many sequences of this length the pages hold."""
        return max(1, min(self.max_seqs, self.pages // ceil_div(longest, PAGE)))


class Span(Protocol):
    """Positions `start` to `stop` of a sequence on one replica."""

    @property
    def replica(self) -> int: ...
    @property
    def start(self) -> int: ...
    @property
    def stop(self) -> int: ...


@dataclass(frozen=True)
class StepShape:
    """The compiled sizes of one step, for kernels whose work is fixed when they are compiled.

    A decode step lists the pages in view of all its rows, end to end. A prefill step cuts each chunk into tiles of
    queries, and each tile sees the pages of its own sequence.
    """

    rows: int
    pages: int  # listed in a decode step; of the longest sequence in a prefill step
    is_prefill: bool

    @classmethod
    def for_decode(cls, rows: int, pages_in_view: int, shape: WorkShape, width: int) -> "StepShape":
        # Pages that weigh under a twentieth of the layer are not worth a program of their own.
        needed = max(pages_in_view, rows, width // 384)
        return cls(rows, ladder(needed, 2, 2, rows * shape.pages_per_seq), False)

    @classmethod
    def for_prefill(cls, chunks: Sequence[Span], shape: WorkShape) -> "StepShape | None":
        """The smallest shape that holds each replica's chunks, or None if none does."""
        replicas: dict[int, list[range]] = {}
        for chunk in chunks:
            replicas.setdefault(chunk.replica, []).append(range(chunk.start, chunk.stop))
        longest = max(chunk.stop for chunk in chunks)
        pages = ladder(longest, _SMALLEST_CAPACITY, 4, shape.capacity) // PAGE
        rows = FEWEST_PREFILL_ROWS
        while True:
            step = cls(min(rows, shape.prefill_rows), pages, True)
            if all(map(step._holds, replicas.values())):
                return step
            if rows >= shape.prefill_rows:
                return None
            rows = max(2 * rows, PREFILL_ROWS)

    @property
    def tile_rows(self) -> int:
        """Each tile copies its sequence's pages, so longer sequences have taller tiles."""
        return min(self.rows, max(_SMALLEST_TILE, self.pages * PAGE // 4))

    @property
    def tiles(self) -> int:
        """Half as many again as the rows fill, since each chunk's last tile is partly empty."""
        return ceil_div(3 * self.rows, 2 * self.tile_rows)

    def _holds(self, chunks: Sequence[range]) -> bool:
        tiles = sum(ceil_div(len(chunk), self.tile_rows) for chunk in chunks)
        return sum(map(len, chunks)) <= self.rows and tiles <= self.tiles

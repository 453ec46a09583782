"""Lays inputs end to end in prefill steps, for work that generates nothing. It knows nothing of JAX.

Each replica takes its inputs one after another, so the pages in use are always consecutive. They are numbered without
end, and each pool is a ring in which a new page takes the place of the oldest.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from launcher.mesh.shapes import PAGE, StepShape, WorkShape, first_page_in_view
from launcher.util.sizes import ceil_div


@dataclass(frozen=True)
class Input:
    """Tokens to run through the layers, of which the last `num_outputs` have outputs that are needed."""

    index: int  # the caller's number for it
    tokens: list[int]
    num_outputs: int
    targets: list[int] | None = None  # the token that follows each of those


@dataclass(frozen=True)
class InputChunk:
    """Positions `start` to `stop` of an input."""

    input: Input
    replica: int
    start: int
    stop: int
    first_page: int  # the number of the input's first page

    @property
    def outputs(self) -> slice:
        """Which of the input's outputs this chunk gives."""
        skipped = len(self.input.tokens) - self.input.num_outputs
        return slice(max(0, self.start - skipped), max(0, self.stop - skipped))

    @property
    def num_outputs(self) -> int:
        return len(range(self.input.num_outputs)[self.outputs])

    @property
    def is_last(self) -> bool:
        return self.stop == len(self.input.tokens)

    @property
    def pages(self) -> range:
        """The numbers of the input's pages, up to this chunk's end."""
        return range(self.first_page, self.first_page + ceil_div(self.stop, PAGE))


class Packer:
    def __init__(self, shape: WorkShape, windows: tuple[int | None, ...], replicas: int, is_dynamic: bool) -> None:
        """`windows` has one for each kind of layer."""
        self._shape = shape
        self._windows = windows
        self._is_dynamic = is_dynamic
        self._latest: list[InputChunk | None] = [None] * replicas

    def steps(self, inputs: Iterable[Input]) -> Iterator[list[InputChunk]]:
        """Each step's chunks. An input is taken only when its turn has come."""
        waiting = iter(inputs)
        upcoming = next(waiting, None)
        while True:
            chunks = self._continued()
            while upcoming and (chunk := self._started(upcoming, chunks)):
                chunks.append(chunk)
                self._latest[chunk.replica] = chunk
                upcoming = next(waiting, None)
            if not chunks:
                return
            yield chunks

    def block_tables(self, chunk: InputChunk) -> list[list[int]]:
        """For each kind of layer, the page of each PAGE positions."""
        pool_sizes = map(self._shape.pool_pages, self._windows)
        return [[page % size for page in chunk.pages] for size in pool_sizes]

    def step_shape(self, chunks: list[InputChunk]) -> StepShape | None:
        """The smallest compiled size that holds the chunks, or None if there is none."""
        return StepShape.for_prefill(chunks, self._shape)

    def _continued(self) -> list[InputChunk]:
        """The next chunk of each input that the last step left unfinished."""
        chunks = []
        for latest in self._latest:
            if latest and not latest.is_last:
                stop = min(len(latest.input.tokens), latest.stop + self._shape.prefill_rows)
                chunk = InputChunk(latest.input, latest.replica, latest.stop, stop, latest.first_page)
                self._latest[chunk.replica] = chunk
                chunks.append(chunk)
        return chunks

    def _started(self, upcoming: Input, chunks: list[InputChunk]) -> InputChunk | None:
        """An input's first chunk, on the least busy replica, or None if the step has no room for it."""
        rows = [0] * len(self._latest)
        for each in chunks:
            rows[each.replica] += each.stop - each.start
        replica = rows.index(min(rows))
        stop = min(len(upcoming.tokens), self._shape.prefill_rows - rows[replica])
        latest = self._latest[replica]
        chunk = InputChunk(upcoming, replica, 0, stop, latest.pages.stop if latest else 0)
        own = [each for each in chunks if each.replica == replica]
        if not stop or len(own) == self._shape.max_seqs or not self._has_pages([*own, chunk]):
            return None
        if not self._is_dynamic and self.step_shape([*chunks, chunk]) is None:
            return None
        return chunk

    def _has_pages(self, chunks: list[InputChunk]) -> bool:
        """Whether one replica's chunks leave alone the pages that the first of them still sees."""
        first = chunks[0]
        for window in self._windows:
            oldest_page = first.first_page + first_page_in_view(first.start, window)
            if chunks[-1].pages.stop - oldest_page > self._shape.pool_pages(window):
                return False
        return True

"""Which pages each sequence of one replica holds. It knows nothing of JAX."""

from dataclasses import dataclass, field, replace

from launcher.engine.page_pool import PagePool
from launcher.engine.sequence import Sequence
from launcher.mesh.shapes import PAGE, WorkShape, first_page_in_view, pages_spanned
from launcher.util.sizes import ceil_div


@dataclass
class BlockTable:
    """One sequence's pages in one pool."""

    pool: PagePool
    window: int | None
    pages: list[int] = field(default_factory=list)  # the page of each PAGE positions
    first_held: int = 0  # those before it lie behind the window, and have gone back to the pool
    is_forked: bool = False  # whether its last page is partly full, and may be another beam's too
    copy_from: int | None = None  # the page that the next step must first copy to its last

    @property
    def must_copy(self) -> bool:
        return self.is_forked and self.pool.ref_counts[self.pages[-1]] > 1

    def missing(self, stop: int) -> int:
        """How many more pages the positions up to `stop` need."""
        return max(0, ceil_div(stop, PAGE) - len(self.pages)) + self.must_copy

    def extend(self, stop: int) -> None:
        """Takes the missing pages."""
        if self.must_copy:
            self.copy_from = self.pages[-1]
            self.pages[-1] = self.pool.allocate()
            self.pool.release(self.copy_from)
        self.is_forked = False
        self.pages += [self.pool.allocate() for _ in range(self.missing(stop))]


class KVCacheManager:
    """No full page is written again, so sharing one needs no copy. Beams also share a last page, until they write."""

    def __init__(self, shape: WorkShape, windows: tuple[int | None, ...], keeps_all_idle_pages: bool) -> None:
        """`windows` has one for each kind of layer. Where pages take memory only once used, few idle ones are kept."""
        self._windows = windows
        most_idle = shape.pages if keeps_all_idle_pages else max(shape.pages_per_seq, shape.pages // 4)
        self.pools = [PagePool(shape.pool_pages(window), most_idle) for window in windows]
        self.tables: dict[Sequence, list[BlockTable]] = {}

    def cached_pages(self, sequence: Sequence) -> int:
        """The most leading pages that the sequence need not compute. A local layer must have only the last window."""
        for count in range(sequence.reusable_pages, 0, -1):
            pairs = zip(self.pools, self._windows, strict=True)
            if all(self._has_in_view(pool, window, sequence, count) for pool, window in pairs):
                return count
        return 0

    def start(self, sequence: Sequence, cached_pages: int) -> bool:
        """Gives a sequence its cached pages, unless the rest of its tokens would crowd those that are running."""
        tables = []
        for pool, window in zip(self.pools, self._windows, strict=True):
            first = first_page_in_view(cached_pages * PAGE, window)
            shared = [pool.share(sequence.page_hash(index)) for index in range(first, cached_pages)]
            tables.append(BlockTable(pool, window, [0] * first + shared, first))
        is_alone = not self.tables
        self.tables[sequence] = tables
        sequence.num_computed = cached_pages * PAGE
        if not is_alone and any(self._pages_needed_soon(kind) > pool.available for kind, pool in enumerate(self.pools)):
            self.free(sequence)
            return False
        return True

    def reserve(self, sequence: Sequence, stop: int) -> bool:
        """Gives a sequence pages for its positions up to `stop`: all of them, or if there are too few, none."""
        tables = self.tables[sequence]
        if any(table.missing(stop) > table.pool.available for table in tables):
            return False
        for table in tables:
            table.extend(stop)
        return True

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Gives a beam all the pages of its parent, if that has not been preempted."""
        if parent not in self.tables:
            return
        is_forked = parent.num_computed % PAGE > 0
        self.tables[child] = []
        for table in self.tables[parent]:
            for page in table.pages[table.first_held :]:
                table.pool.hold(page)
            self.tables[child].append(replace(table, pages=list(table.pages), is_forked=is_forked))

    def take_copies(self, sequence: Sequence) -> list[int]:
        """For each kind of layer, the page to copy before the sequence's step; or none. Each is told once."""
        sources = []
        for table in self.tables[sequence]:
            if table.copy_from is not None:
                sources.append(table.copy_from)
                table.copy_from = None
        return sources

    def advance(self, sequence: Sequence, num_computed: int) -> None:
        """Publishes the pages that a step has filled, and gives back those that are now behind a window."""
        filled = range(sequence.num_computed // PAGE, num_computed // PAGE)
        sequence.num_computed = num_computed
        for table in self.tables[sequence]:
            for index in filled:
                table.pages[index] = table.pool.publish(table.pages[index], sequence.page_hash(index))
            while table.first_held < first_page_in_view(num_computed, table.window):
                table.pool.release(table.pages[table.first_held])
                table.first_held += 1

    def free(self, sequence: Sequence) -> None:
        """Takes back a sequence's pages. The last go first, since they are the least likely to be wanted again."""
        for table in self.tables.pop(sequence, ()):
            for page in reversed(table.pages[table.first_held :]):
                table.pool.release(page)

    def _pages_needed_soon(self, kind: int) -> int:
        """What the sequences need for their known tokens, and one more each. With less, a start leads to preemption."""
        needed = 0
        for sequence, tables in self.tables.items():
            table = tables[kind]
            missing = table.missing(len(sequence.tokens))
            if table.window is not None:
                missing = min(missing, pages_spanned(table.window + PAGE))
            needed += missing + 1
        return needed

    @staticmethod
    def _has_in_view(pool: PagePool, window: int | None, sequence: Sequence, count: int) -> bool:
        in_view = range(first_page_in_view(count * PAGE, window), count)
        return all(pool.has(sequence.page_hash(index)) for index in reversed(in_view))

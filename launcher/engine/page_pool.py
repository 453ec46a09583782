"""The pages of one kind of layer: who holds each, and which full ones can be used again."""

from collections import OrderedDict


class PagePool:
    """A page is unused, held by one sequence or more, or idle: held by none, but kept under its hash."""

    def __init__(self, size: int, most_idle: int) -> None:
        self.size = size
        self.ref_counts = [0] * size
        self._most_idle = most_idle
        # A stack, so that a page that has taken memory goes out again before one that never has.
        self._unused = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # oldest first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._unused) + len(self._idle)

    def allocate(self) -> int:
        """A page for one sequence to write."""
        if not self._unused:
            self._evict()
        page = self._unused.pop()
        self.ref_counts[page] = 1
        return page

    def has(self, page_hash: bytes) -> bool:
        return page_hash in self._page_of

    def share(self, page_hash: bytes) -> int:
        """The full page of this hash, with one more holder."""
        page = self._page_of[page_hash]
        self._idle.pop(page, None)
        self.hold(page)
        return page

    def hold(self, page: int) -> None:
        self.ref_counts[page] += 1

    def publish(self, page: int, page_hash: bytes) -> int:
        """Offers a page that is now full to others. Returns the page to hold, which is an equal one if that exists."""
        if self.has(page_hash):
            equal = self.share(page_hash)
            self.release(page)
            return equal
        self._page_of[page_hash] = page
        self._hash_of[page] = page_hash
        return page

    def release(self, page: int) -> None:
        self.ref_counts[page] -= 1
        if self.ref_counts[page]:
            return
        if page not in self._hash_of:
            self._unused.append(page)
            return
        self._idle[page] = None
        if len(self._idle) > self._most_idle:
            self._evict()

    def _evict(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._hash_of.pop(page)]
        self._unused.append(page)

"""Decides which sequences run next, and how many tokens of each. It knows nothing of JAX.

Sequences have a rank, in which short prompts pass long ones, but not for ever. They start in that order. When pages run
out, a sequence takes those of the last in rank, which is computed again later. So the first can always go on.

A beam search's beams are sequences like any other, at the rank of the one that asked for it. They normally share a
step. Where rows or pages are short they take turns, and those that wait are the first to lose their pages.
"""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import count

from launcher.engine.beam_search import Beam, BeamSearch
from launcher.engine.chunk import ScheduledChunk
from launcher.engine.kv_cache_manager import KVCacheManager
from launcher.engine.outputs import TokenScore
from launcher.engine.scheduled_batch import ScheduledBatch
from launcher.engine.sequence import Sequence
from launcher.mesh.shapes import LOOKAHEAD, PAGE, StepShape, WorkShape


@dataclass
class _Place:
    rank: tuple[int, int]  # the step by which it is due, in tokens, and then its arrival
    replica: int
    has_run: bool = False


class Scheduler:
    def __init__(self, shape: WorkShape, windows: tuple[int | None, ...], replicas: int, is_dynamic: bool) -> None:
        """Only dynamic kernels can run prefill and decode in one step. For others, the two take turns."""
        self._shape = shape
        self._is_dynamic = is_dynamic
        self.managers = [KVCacheManager(shape, windows, not is_dynamic) for _ in range(replicas)]
        self._places: dict[Sequence, _Place] = {}
        self._searches: dict[Sequence, BeamSearch] = {}  # by each added sequence that waits for one
        self._latest_search: BeamSearch | None = None  # which its prompt's later samples can join
        self._added = 0
        self._arrivals = count()
        self._steps = 0
        self._was_prefill = False
        self.preemptions = 0

    @property
    def room(self) -> int:
        """How many more sequences can be added."""
        return self._shape.max_seqs * len(self.managers) - self._added

    def add(self, sequence: Sequence) -> None:
        """Queues a sequence on the least busy replica, and among those on the one that has most of its prompt."""
        assert self.room and sequence.longest <= self._shape.capacity
        if sequence.params.beams > 1 and sequence.longest > sequence.prompt_length:
            self._add_to_search(sequence)
        else:
            self._added += 1
            self._place(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Takes out an added sequence that has not ended."""
        self._added -= 1
        search = self._searches.pop(sequence, None)
        if search is None:
            self._drop(sequence)
            return
        search.sequences.remove(sequence)
        if not search.sequences:
            for beam in search.beams:
                self._drop(beam)
            if search.beams and search is self._latest_search:
                self._latest_search = None

    def _add_to_search(self, sequence: Sequence) -> None:
        if not (self._latest_search and self._latest_search.join(sequence)):
            self._latest_search = BeamSearch(sequence)
            self._place(self._latest_search.beams[0])
        if not sequence.is_ended:
            self._added += 1
            self._searches[sequence] = self._latest_search

    def _place(self, sequence: Sequence) -> None:
        loads = Counter(place.replica for place in self._places.values())
        replica = min(
            range(len(self.managers)), key=lambda each: (loads[each], -self.managers[each].cached_pages(sequence))
        )
        due = self._steps * self._shape.prefill_rows + sequence.prompt_length
        self._places[sequence] = _Place((due, next(self._arrivals)), replica)

    def _drop(self, sequence: Sequence) -> None:
        self._manager(sequence).free(sequence)
        del self._places[sequence]

    def schedule(self) -> list[ScheduledChunk]:
        """The next step's chunks. Decoding goes ahead of prefill, so that a long prompt never stalls it."""
        self._steps += 1
        ready = (sequence for sequence in self._places if not sequence.is_waiting)
        ranked = sorted(ready, key=lambda sequence: self._places[sequence].rank)
        has_prefill = not all(map(self._is_decoding, ranked))
        chunks: list[ScheduledChunk] = []
        if self._is_dynamic or self._was_prefill:
            self._add_decode(chunks, ranked)
        if self._is_dynamic or not chunks:
            self._add_prefill(chunks, ranked)
        if not chunks:
            self._add_decode(chunks, [sequence for sequence in ranked if not sequence.is_ended])
        prefill_waits_its_turn = has_prefill and self._was_prefill and not self._is_dynamic
        self._was_prefill = any(chunk.is_prefill for chunk in chunks)
        if self._was_prefill or prefill_waits_its_turn:
            return chunks
        return [self._with_room(chunk) for chunk in chunks]

    def batch_of(self, chunks: list[ScheduledChunk], steps: int = 1) -> ScheduledBatch:
        entries = []
        for chunk in chunks:
            manager = self.managers[chunk.replica]
            block_tables = [table.pages for table in manager.tables[chunk.sequence]]
            entries.append(chunk.as_entry(block_tables, manager.take_copies(chunk.sequence)))
        return ScheduledBatch(entries, any(chunk.is_prefill for chunk in chunks), steps)

    def update(self, chunk: ScheduledChunk, scores: list[TokenScore]) -> None:
        """Records what a step gave for a chunk, up to the first draft token that was wrong."""
        sequence = chunk.sequence
        own_stop = chunk.stop - len(chunk.draft_tokens)
        num_computed = own_stop
        draft_tokens = iter(chunk.draft_tokens)
        for score in scores:
            sequence.record(score)
            if sequence.is_ended:
                break
            if sequence.next_scored > own_stop:  # the token follows the chunk's own, so a draft token may stand for it
                if score.token != next(draft_tokens, None):
                    break
                num_computed += 1
        if sequence.error is None:
            self._manager(sequence).advance(sequence, num_computed)
        if isinstance(sequence, Beam):
            if all(beam.is_waiting for beam in sequence.search.beams):
                self._advance(sequence.search)
        elif sequence.is_ended:
            self.remove(sequence)

    def _advance(self, search: BeamSearch) -> None:
        """Moves the places and pages of a search's beams on to their continuations."""
        earlier = search.beams
        parents = search.advance()
        for parent, beam in zip(parents, search.beams, strict=True):
            self._places[beam] = replace(self._places[parent])
            self._manager(parent).fork(parent, beam)
        for beam in earlier:
            self._drop(beam)
        if not search.beams:
            for sequence in list(search.sequences):
                self.remove(sequence)

    def _add_decode(self, chunks: list[ScheduledChunk], ranked: list[Sequence]) -> None:
        for sequence in ranked:
            start = sequence.num_computed
            if not self._is_decoding(sequence) or self._is_full(chunks, self._places[sequence].replica):
                continue
            if self._reserve(sequence, start + 1, chunks):
                chunks.append(ScheduledChunk(sequence, self._places[sequence].replica, start, start + 1, False))

    def _add_prefill(self, chunks: list[ScheduledChunk], ranked: list[Sequence]) -> None:
        rows_left = [self._shape.prefill_rows] * len(self.managers)
        for chunk in chunks:
            rows_left[chunk.replica] -= 1
        short_of_pages: set[int] = set()  # replicas where nothing may start, lest it pass a sequence that waits
        for sequence in ranked:
            replica = self._places[sequence].replica
            if self._is_decoding(sequence) or not rows_left[replica] or self._is_full(chunks, replica):
                continue
            if sequence not in self.managers[replica].tables:
                if replica in short_of_pages:
                    continue
                cached_pages = self.managers[replica].cached_pages(sequence)
                if self._another_is_filling(sequence, cached_pages):
                    continue
                if not self._start(sequence, cached_pages):
                    short_of_pages.add(replica)
                    continue
            start = sequence.num_computed
            # The last token that a sequence can have is followed by nothing, so it is never computed.
            stop = min(len(sequence.tokens), sequence.longest - 1, start + rows_left[replica])
            chunk = ScheduledChunk(sequence, replica, start, stop, True)
            if stop == start:  # no new token was asked for
                sequence.finish("length")
                self.remove(sequence)
            elif not self._has_compiled_size([*chunks, chunk]):
                continue
            elif self._reserve(sequence, stop, chunks):
                chunks.append(chunk)
                rows_left[replica] -= stop - start
            else:
                short_of_pages.add(replica)

    def _start(self, sequence: Sequence, cached_pages: int) -> bool:
        place = self._places[sequence]
        manager = self._manager(sequence)
        if not self._has_rows_for(sequence):
            return False
        if not manager.start(sequence, cached_pages):
            if not all(other.is_waiting for other in manager.tables):
                return False
            for other in list(manager.tables):  # or beams would wait for one that waits for their pages
                self._preempt(other)
            manager.start(sequence, manager.cached_pages(sequence))
        if not place.has_run:  # after a preemption it finds its own pages, which saved the client nothing
            sequence.num_reused = max(0, sequence.num_computed - sequence.virtual_tokens)
        place.has_run = True
        return True

    def _has_rows_for(self, sequence: Sequence) -> bool:
        """Whether a step can hold it beside all that have started. A search counts as all its beams from the first."""
        if not self._searches:
            return True
        widths: dict[object, int] = {}
        for each in (*self._manager(sequence).tables, sequence):
            if isinstance(each, Beam):
                widths[each.search] = each.params.beams
            else:
                widths[each] = 1
        return len(widths) == 1 or sum(widths.values()) <= self._shape.max_seqs

    def _is_full(self, chunks: list[ScheduledChunk], replica: int) -> bool:
        """Whether the step has all the sequences that it can hold. Only beams can be more."""
        return bool(self._searches) and sum(chunk.replica == replica for chunk in chunks) == self._shape.max_seqs

    def _another_is_filling(self, sequence: Sequence, page: int) -> bool:
        """Whether the page that a sequence would compute next is on its way, as for a prompt's later samples."""
        if page >= sequence.reusable_pages:
            return False
        end = (page + 1) * PAGE
        others = (other for other in self._manager(sequence).tables if other.num_computed < end < len(other.tokens))
        return any(other.page_hash(page) == sequence.page_hash(page) for other in others)

    def _reserve(self, sequence: Sequence, stop: int, chunks: list[ScheduledChunk]) -> bool:
        """Finds pages for a sequence, if need be by preempting later ones that are not in this step."""
        manager = self._manager(sequence)
        while not manager.reserve(sequence, stop):
            scheduled = {chunk.sequence for chunk in chunks}
            others = [other for other in manager.tables if other not in scheduled]
            last = max(others, key=lambda other: (other.is_waiting, self._places[other].rank, other is not sequence))
            if last is sequence:
                return False
            self._preempt(last)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._manager(sequence).free(sequence)
        self.preemptions += 1

    def _with_room(self, chunk: ScheduledChunk) -> ScheduledChunk:
        """A decode chunk with pages for a few more positions, if there are any to spare."""
        if isinstance(chunk.sequence, Beam):  # its next token depends on the other beams
            return chunk
        room = min(LOOKAHEAD - 1, chunk.sequence.longest - 1 - chunk.stop)
        if not self.managers[chunk.replica].reserve(chunk.sequence, chunk.stop + room):
            room = -chunk.stop % PAGE  # what is left of its last page
        return replace(chunk, room=room)

    def _has_compiled_size(self, chunks: list[ScheduledChunk]) -> bool:
        if self._is_dynamic:
            return True
        return StepShape.for_prefill(chunks, self._shape) is not None

    def _is_decoding(self, sequence: Sequence) -> bool:
        is_running = sequence in self._manager(sequence).tables
        return is_running and sequence.new_tokens > 0 and sequence.num_computed == len(sequence.tokens) - 1

    def _manager(self, sequence: Sequence) -> KVCacheManager:
        return self.managers[self._places[sequence].replica]

"""A sequence's part of one step, as the scheduler and the proposer see it."""

from dataclasses import dataclass, field, replace

from launcher.engine.scheduled_batch import PICK, BatchEntry
from launcher.engine.sequence import Sequence


@dataclass(frozen=True)
class ScheduledChunk:
    """Positions `start` to `stop` of a sequence. The last may be `draft_tokens`, which continue its own."""

    sequence: Sequence
    replica: int
    start: int
    stop: int
    is_prefill: bool
    room: int = 0  # further positions that have pages, and that the sequence may yet need
    draft_tokens: list[int] = field(default_factory=list)

    def with_draft_tokens(self, tokens: list[int]) -> "ScheduledChunk":
        assert len(tokens) <= self.room
        return replace(self, stop=self.stop + len(tokens), room=self.room - len(tokens), draft_tokens=tokens)

    def as_entry(self, block_tables: list[list[int]]) -> BatchEntry:
        sequence = self.sequence
        known = sequence.tokens
        first_scored = max(self.start + 1, sequence.next_scored)
        next_tokens = [known[index] if index < len(known) else PICK for index in range(first_scored, self.stop + 1)]
        history = known[: self.stop] + self.draft_tokens if sequence.options.penalty != 1 else []
        tokens = known[self.start : self.stop] + self.draft_tokens
        return BatchEntry(
            self.replica, self.start, tokens, block_tables, next_tokens, sequence.options, sequence.key, history
        )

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
        """The chunk with these after any that it has, as far as the sequence's grammar allows them."""
        assert len(tokens) <= self.room
        draft_tokens = self.sequence.allowed_part(self.draft_tokens + tokens)
        added = len(draft_tokens) - len(self.draft_tokens)
        return replace(self, stop=self.stop + added, room=self.room - added, draft_tokens=draft_tokens)

    def as_entry(self, block_tables: list[list[int]], copy_from: list[int]) -> BatchEntry:
        sequence = self.sequence
        known = sequence.tokens
        tokens = known + self.draft_tokens if self.draft_tokens else known
        first_scored = max(self.start + 1, sequence.next_scored)
        next_tokens = [known[index] if index < len(known) else PICK for index in range(first_scored, self.stop + 1)]
        picks = next_tokens.count(PICK)
        return BatchEntry(
            replica=self.replica,
            start=self.start,
            tokens=tokens[self.start : self.stop],
            block_tables=block_tables,
            next_tokens=next_tokens,
            options=sequence.options,
            key=sequence.key,
            history=tokens[: self.stop] if sequence.options.changes_logits else [],
            rules=sequence.rules,
            allowed=sequence.allowed_masks(self.draft_tokens)[-picks:] if picks else [],
            copy_from=copy_from,
        )

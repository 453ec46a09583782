"""The decode loop's one step: schedule, guess, run, record. Drafts join and leave between steps."""

from dataclasses import dataclass

from launcher.engine.executor import MOST_STEPS, Executor
from launcher.engine.kv_cache_manager import KVCacheManager, Slot
from launcher.engine.model_runner import ModelRunner, ScheduledChunk
from launcher.engine.outputs import TokenScore
from launcher.engine.sequence import Sequence
from launcher.engine.speculative import Proposer
from launcher.mesh.axes import DATA
from launcher.mesh.shapes import WorkShape

_SECONDS_A_ROLL = 0.06  # text reaches the user, and new drafts get in, only between them


@dataclass
class _Seat:
    slot: Slot
    due: int  # in tokens read. Short prompts pass long ones, but not for ever.
    has_started: bool = False


class Scheduler:
    def __init__(self, executor: Executor, shape: WorkShape, proposer: Proposer) -> None:
        self.shape, self._executor, self._proposer = shape, executor, proposer
        self._runner = ModelRunner(executor, shape)
        self._slots = KVCacheManager(shape, executor.mesh.shape[DATA], executor.spec.windows)
        self._seats: dict[Sequence, _Seat] = {}
        self._steps, self._most_steps = 0, MOST_STEPS

    @property
    def room(self) -> int:
        return self._slots.free

    def admit(self, sequence: Sequence) -> None:
        assert sequence.longest <= self.shape.capacity
        due = self._steps * self.shape.prefill_rows + sequence.prompt_length
        self._seats[sequence] = _Seat(self._slots.take(sequence.unscored_prefix), due)

    def remove(self, sequence: Sequence) -> None:
        self._slots.release(self._seats.pop(sequence).slot)

    def step(self) -> None:
        """Gives each decoding draft a token or more, and reads as much of the waiting prompts as a step holds."""
        self._steps += 1
        chunks = self._schedule()
        if any(not chunk.sequence.new_tokens for chunk in chunks):
            self._run_step(chunks)
        elif chunks:
            with self._proposer.proposing(chunks, self._runner) as proposed:
                (self._run_step if any(chunk.draft_tokens for chunk in proposed) else self._decode_steps)(proposed)
        for sequence in [sequence for sequence in self._seats if sequence.finish_reason]:
            self.remove(sequence)

    def _run_step(self, chunks: list[ScheduledChunk]) -> None:
        for chunk, scores in zip(chunks, self._runner.run(chunks), strict=True):
            self._record(chunk, scores)

    def _decode_steps(self, chunks: list[ScheduledChunk]) -> None:
        """Steps past an end-of-text token are wasted, so their number grows only as the text does."""
        longest, started = max(chunk.sequence.new_tokens for chunk in chunks), self._executor.clock()
        steps = min(self._most_steps, 1 + longest // 4, 1 + min(chunk.room for chunk in chunks))
        for chunk, scores in zip(chunks, self._runner.decode_steps(chunks, steps, self._executor.weights), strict=True):
            self._record(chunk.with_draft_tokens([score.token for score in scores[:-1]]), scores)
        if not self._executor.several_hosts:  # whose timings would differ
            self._most_steps = min(MOST_STEPS, 1 + int(steps * _SECONDS_A_ROLL / (self._executor.clock() - started)))

    def _schedule(self) -> list[ScheduledChunk]:
        """Decoding drafts go ahead of prompts, so a long prompt never stalls them."""
        chunks, rows_left = [], [self.shape.prefill_rows] * self._executor.mesh.shape[DATA]
        for sequence, seat in sorted(self._seats.items(), key=lambda pair: (not pair[0].new_tokens, pair[1].due)):
            slot = seat.slot
            if not rows_left[slot.replica]:
                continue
            if not seat.has_started:  # only now, since a prompt ahead of it may have filled in what they share
                if (source := self._slots.start(slot, sequence.unscored_prefix)) is not slot:
                    self._runner.copy_slot(source, slot)
                seat.has_started, sequence.cached, sequence.reused = True, len(slot.tokens), len(slot.tokens)
            # The last token that a draft can have is followed by nothing, so it is never read.
            if count := min(min(len(sequence.tokens), sequence.longest - 1) - sequence.cached, rows_left[slot.replica]):
                chunks.append(ScheduledChunk(sequence, slot, sequence.cached, sequence.cached + count))
                rows_left[slot.replica] -= count
            else:  # no new token was asked for
                sequence.finish("length")
        return chunks

    @staticmethod
    def _record(chunk: ScheduledChunk, scores: list[TokenScore]) -> None:
        sequence, read = chunk.sequence, chunk.stop - len(chunk.draft_tokens)
        draft_tokens = iter(chunk.draft_tokens)
        for position, score in zip(chunk.logit_positions, scores, strict=True):
            sequence.record(position + 1, score)
            if position + 1 >= sequence.prompt_length:
                if sequence.finish_reason or score.token != next(draft_tokens, None):
                    break
                read += 1
        sequence.cached = read
        chunk.slot.tokens += sequence.tokens[chunk.start : read]
        chunk.slot.written = max(chunk.slot.written, chunk.stop)

"""Proposes a sequence's next tokens, so that one reading of the weights can confirm several.

A draft token is kept only if the model itself picks it, with the same random numbers. So no result changes.
"""

import contextlib
import threading
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from launcher.engine.chunk import ScheduledChunk
from launcher.engine.draft_length import DraftLength
from launcher.engine.draft_model import make_draft_model
from launcher.engine.executor import Executor
from launcher.model.weights import Weights

# From decode chunks, a number of steps and some weights, to the tokens that those would pick for each.
Decode = Callable[[list[ScheduledChunk], int, Weights], list[list[int]]]

_WORTH_A_DRAFT_MODEL = 48  # tokens still to come: making it takes about as long as that many save
_MATCHES = (16, 8, 4, 2)  # tokens. The shortest is a worse bet than the draft model.
_MOST_SEQUENCES = 4  # more leave too few rows to spare
_TIMED_STEPS = 3
_STEPS_BETWEEN_TIMINGS = 64
_MARGIN = 1.05  # by which a proposal must win, since plain steps are timed when few of them share a dispatch
# These count in plain steps.
_MOST_CREDIT = 8
_MOST_DEBT = 3
_SHORTEST_REST = 16
_LONGEST_REST = 1024
_UNTIMED_COST = 1.3  # of verifying, which has more rows and waits for the host. It is a guess.


@dataclass
class Payoff:
    """Rests a way of proposing that has lost time, for longer each time that it does so."""

    credit: float = 0
    rest: int = _SHORTEST_REST
    resumes_at: int = 0

    def record(self, steps_saved: float, now: int) -> None:
        self.credit = min(self.credit + steps_saved, _MOST_CREDIT)
        if self.credit == _MOST_CREDIT:
            self.rest = _SHORTEST_REST
        elif self.credit < -_MOST_DEBT:
            self.credit = 0
            self.resumes_at = now + self.rest
            self.rest = min(2 * self.rest, _LONGEST_REST)


class Proposer:
    """Takes draft tokens from a repeat earlier in the text, or else from the draft model."""

    def __init__(self, executor: Executor, has_room_for_draft_model: bool) -> None:
        self._executor = executor
        self._may_draft = has_room_for_draft_model and executor.follows_the_clock
        self._draft_model: Weights | None = None
        self._lock = threading.Lock()
        self._steps = 0
        self._repeats = Payoff()
        self._drafts = Payoff()
        # The latest plain steps' times, by their number of sequences.
        self._plain_seconds: dict[int, deque[float]] = defaultdict(partial(deque, maxlen=_TIMED_STEPS))
        self._draft_lengths: dict[int, DraftLength] = defaultdict(DraftLength)  # likewise
        self.proposed = 0
        self.accepted = 0

    @contextlib.contextmanager
    def proposing(self, chunks: list[ScheduledChunk], decode: Decode) -> Iterator[list[ScheduledChunk]]:
        """The decode chunks with their draft tokens. The caller runs and records them inside, where they are timed."""
        all_params = [chunk.sequence.params for chunk in chunks]
        if len(chunks) > _MOST_SEQUENCES or any(params.no_speculation or params.beams > 1 for params in all_params):
            yield chunks
            return
        self._steps += 1
        is_timed = self._executor.follows_the_clock
        plain = self._plain_seconds[len(chunks)]
        needs_timing = is_timed and (len(plain) < _TIMED_STEPS or self._steps % _STEPS_BETWEEN_TIMINGS == 0)
        draft_model = self._ready_draft_model(chunks) if self._steps >= self._drafts.resumes_at else None
        started = self._executor.programs.clock()
        payoff = None
        draft_steps = 0
        if not needs_timing:
            chunks, payoff, draft_steps = self._propose(chunks, decode, draft_model)
        yield chunks
        seconds = self._executor.programs.clock() - started
        made = [max(1, chunk.sequence.num_computed - chunk.start) for chunk in chunks]
        if payoff is None:
            plain.append(seconds / max(made))
            return
        cost = _MARGIN * seconds / min(plain) if is_timed else _UNTIMED_COST
        payoff.record(fmean(made) - cost, self._steps)
        if draft_steps and all(len(chunk.draft_tokens) == draft_steps for chunk in chunks):
            self._draft_lengths[len(chunks)].record(draft_steps, [count - 1 for count in made], seconds)
        self.proposed += sum(len(chunk.draft_tokens) for chunk in chunks)
        self.accepted += sum(made) - len(chunks)

    def _propose(
        self, chunks: list[ScheduledChunk], decode: Decode, draft_model: Weights | None
    ) -> tuple[list[ScheduledChunk], Payoff | None, int]:
        """The chunks with draft tokens, the payoff of their source if there are any, and the draft model's steps."""
        most = self._executor.kernels.spare_rows // len(chunks) - 1
        if self._steps >= self._repeats.resumes_at:
            matches = _MATCHES[:-1] if draft_model else _MATCHES
            chunks = [
                chunk.with_draft_tokens(repeated(chunk.sequence.tokens, matches, min(most, chunk.room)))
                for chunk in chunks
            ]
        bare = [chunk for chunk in chunks if chunk.room and not chunk.draft_tokens]
        if not (draft_model and bare):
            has_repeats = any(chunk.draft_tokens for chunk in chunks)
            return chunks, self._repeats if has_repeats else None, 0
        # The draft model writes to the model's own cache, at places that the model then writes again.
        steps = min(self._draft_lengths[len(chunks)].choose(most // 2), *(chunk.room for chunk in bare))
        drafted = {
            chunk.sequence: chunk.with_draft_tokens(tokens)
            for chunk, tokens in zip(bare, decode(bare, steps, draft_model), strict=True)
        }
        return [drafted.get(chunk.sequence, chunk) for chunk in chunks], self._drafts, steps

    def _ready_draft_model(self, chunks: list[ScheduledChunk]) -> Weights | None:
        to_come = max(chunk.sequence.longest - 1 - chunk.stop for chunk in chunks)
        with self._lock:
            if self._draft_model is None and self._may_draft and to_come >= _WORTH_A_DRAFT_MODEL:
                self._draft_model = make_draft_model(self._executor)
        return self._draft_model


def repeated(tokens: list[int], matches: tuple[int, ...], most: int) -> list[int]:
    """What followed when the last few tokens last came before: no more draft tokens than tokens matched."""
    packed = array("I", tokens)
    text, size = packed.tobytes(), packed.itemsize
    for length in matches:
        found = text.rfind(text[-length * size :], 0, -size)
        if found >= 0 and found % size == 0:
            followers = tokens[found // size + length :]
            return [followers[index % len(followers)] for index in range(min(most, length))]
    return []

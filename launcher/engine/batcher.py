"""The decode loop's one step: schedule, guess, run, record. Drafts join and leave between steps."""

from dataclasses import dataclass

from launcher.engine.completion import Draft, TokenScore
from launcher.engine.programs import MOST_STEPS, Programs
from launcher.engine.slots import Slot, Slots
from launcher.engine.speculation import Guesser
from launcher.engine.steps import Run, Stepper
from launcher.mesh.axes import DATA
from launcher.mesh.shapes import WorkShape

_SECONDS_A_ROLL = 0.06  # text reaches the user, and new drafts get in, only between them


@dataclass
class _Seat:
    slot: Slot
    due: int  # in tokens read. Short prompts pass long ones, but not for ever.
    has_started: bool = False


class Batcher:
    def __init__(self, programs: Programs, shape: WorkShape, guesser: Guesser) -> None:
        self.shape, self._programs, self._guesser = shape, programs, guesser
        self._stepper = Stepper(programs, shape)
        self._slots = Slots(shape, programs.mesh.shape[DATA], programs.spec.windows)
        self._seats: dict[Draft, _Seat] = {}
        self._steps, self._most_steps = 0, MOST_STEPS

    @property
    def room(self) -> int:
        return self._slots.free

    def admit(self, draft: Draft) -> None:
        assert draft.longest <= self.shape.capacity
        due = self._steps * self.shape.prefill_rows + draft.prompt_length
        self._seats[draft] = _Seat(self._slots.take(draft.unscored_prefix), due)

    def remove(self, draft: Draft) -> None:
        self._slots.release(self._seats.pop(draft).slot)

    def step(self) -> None:
        """Gives each decoding draft a token or more, and reads as much of the waiting prompts as a step holds."""
        self._steps += 1
        runs = self._schedule()
        if any(not run.draft.new_tokens for run in runs):
            self._read(runs)
        elif runs:
            with self._guesser.guessing(runs, self._stepper) as guessed:
                (self._read if any(run.guesses for run in guessed) else self._roll)(guessed)
        for draft in [draft for draft in self._seats if draft.finish_reason]:
            self.remove(draft)

    def _read(self, runs: list[Run]) -> None:
        for run, scores in zip(runs, self._stepper.run(runs), strict=True):
            self._record(run, scores)

    def _roll(self, runs: list[Run]) -> None:
        """Steps past an end-of-text token are wasted, so their number grows only as the text does."""
        longest, started = max(run.draft.new_tokens for run in runs), self._programs.clock()
        steps = min(self._most_steps, 1 + longest // 4, 1 + min(run.room for run in runs))
        for run, scores in zip(runs, self._stepper.roll(runs, steps, self._programs.weights), strict=True):
            self._record(run.with_guesses([score.token for score in scores[:-1]]), scores)
        if not self._programs.several_hosts:  # whose timings would differ
            self._most_steps = min(MOST_STEPS, 1 + int(steps * _SECONDS_A_ROLL / (self._programs.clock() - started)))

    def _schedule(self) -> list[Run]:
        """Decoding drafts go ahead of prompts, so a long prompt never stalls them."""
        runs, rows_left = [], [self.shape.prefill_rows] * self._programs.mesh.shape[DATA]
        for draft, seat in sorted(self._seats.items(), key=lambda pair: (not pair[0].new_tokens, pair[1].due)):
            slot = seat.slot
            if not rows_left[slot.replica]:
                continue
            if not seat.has_started:  # only now, since a prompt ahead of it may have filled in what they share
                if (source := self._slots.start(slot, draft.unscored_prefix)) is not slot:
                    self._stepper.copy_slot(source, slot)
                seat.has_started, draft.cached, draft.reused = True, len(slot.tokens), len(slot.tokens)
            # The last token that a draft can have is followed by nothing, so it is never read.
            if count := min(min(len(draft.tokens), draft.longest - 1) - draft.cached, rows_left[slot.replica]):
                runs.append(Run(draft, slot, draft.cached, draft.cached + count))
                rows_left[slot.replica] -= count
            else:  # no new token was asked for
                draft.finish("length")
        return runs

    @staticmethod
    def _record(run: Run, scores: list[TokenScore]) -> None:
        draft, read = run.draft, run.stop - len(run.guesses)
        guesses = iter(run.guesses)
        for position, score in zip(run.wanted, scores, strict=True):
            draft.record(position + 1, score)
            if position + 1 >= draft.prompt_length:
                if draft.finish_reason or score.token != next(guesses, None):
                    break
                read += 1
        draft.cached = read
        run.slot.tokens += draft.tokens[run.start : read]
        run.slot.written = max(run.slot.written, run.stop)

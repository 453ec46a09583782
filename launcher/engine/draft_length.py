"""Chooses how many tokens the draft model offers at a time, from what each number has cost on this machine."""

from collections import deque

# Past 5, the step that verifies them needs a second tile of rows. The first, slow round goes to the least likely.
_LENGTHS = (1, 5, 3, 2)
_TIMINGS = 3
_ROUNDS_BETWEEN_TRIALS = 64


class DraftLength:
    def __init__(self) -> None:
        self._seconds: dict[int, deque[float]] = {length: deque(maxlen=_TIMINGS) for length in _LENGTHS}
        self._rounds = 0
        # As if nine in ten had held so far, so that the first mistake does not decide.
        self._accepted = 9
        self._judged = 10

    def choose(self, most: int) -> int:
        """The length up to `most` that promises the most tokens a second. Each is tried first, and now and again."""
        lengths = [length for length in _LENGTHS if length <= most]
        untried = [length for length in lengths if not self._seconds[length]]
        if untried:
            return untried[0]
        trials, since_trial = divmod(self._rounds, _ROUNDS_BETWEEN_TRIALS)
        if not since_trial:
            return lengths[trials % len(lengths)]
        return max(lengths, key=self._tokens_a_second)

    def record(self, length: int, accepted: list[int], seconds: float) -> None:
        """Takes a round's time, and how many of its `length` draft tokens held for each sequence."""
        self._rounds += 1
        self._accepted += sum(accepted)
        self._judged += sum(min(count + 1, length) for count in accepted)  # none after a mistake is judged
        if length in self._seconds:
            self._seconds[length].append(seconds)

    def _tokens_a_second(self, length: int) -> float:
        chance = self._accepted / self._judged
        return sum(chance**held for held in range(length + 1)) / min(self._seconds[length])

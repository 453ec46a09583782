"""The draft's length on simulated machines, against the best by brute force."""

import random
from collections import Counter

import pytest

from launcher.engine.draft_length import DraftLength


@pytest.mark.parametrize(
    ("chance", "draft_step", "verified_row", "best"),
    [(0.95, 0.25, 0.02, 5), (0.5, 0.5, 0.1, 1), (0.8, 0.35, 0, 3)],
    ids=["a good draft", "a poor one", "between"],
)
def test_it_settles_on_the_fastest_length(chance, draft_step, verified_row, best):
    def seconds(length):
        return 1 + length * (draft_step + verified_row)

    assert best == max((1, 2, 3, 5), key=lambda length: (1 - chance ** (length + 1)) / seconds(length))
    luck = random.Random(0)
    lengths = DraftLength()
    chosen = Counter()
    for _ in range(3000):
        length = lengths.choose(7)
        held = next((count for count in range(length) if luck.random() > chance), length)
        lengths.record(length, [held], seconds(length))
        chosen[length] += 1
    assert chosen.most_common(1)[0][0] == best
    assert lengths.choose(2) <= 2

"""The overlap, order and bounds of loading."""

import random
import threading

import pytest

from launcher.loader.pipeline import Pipeline


def test_matrices_are_read_side_by_side_and_agreed_on_in_order():
    has_read = [threading.Event() for _ in range(4)]
    has_read[3].set()
    agreed = []

    def read(index):
        assert has_read[index + 1].wait(60)  # so the last is read first
        has_read[index].set()
        return index

    with Pipeline(3, 100) as pipeline:
        placed = [pipeline.submit(1, lambda i=i: read(i), agreed.append, lambda index, _: -index) for i in range(3)]
        assert [each.result() for each in placed] == [0, -1, -2]
    assert agreed == [0, 1, 2]


@pytest.mark.parametrize("seed", range(5))
def test_what_is_in_hand_stays_within_the_bounds(seed):
    sizes = random.Random(seed).choices(range(1, 11), k=200)
    in_hand = []
    lock = threading.Lock()

    def read(size):
        with lock:
            in_hand.append(size)
            assert len(in_hand) <= 4 and sum(in_hand) <= 10
        return size

    def place(size, _):
        with lock:
            in_hand.remove(size)
        return size

    with Pipeline(4, 10) as pipeline:
        placed = [pipeline.submit(size, lambda size=size: read(size), str, place) for size in sizes]
        assert [each.result() for each in placed] == sizes


def test_an_error_stops_the_later_matrices():
    started = []
    with pytest.raises(ZeroDivisionError), Pipeline(1, 1) as pipeline:
        pipeline.submit(1, lambda: 1 / 0, str, max)
        pipeline.submit(1, lambda: started.append(True), str, max)
    assert not started

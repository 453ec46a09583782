"""The packer and the sliding window, which are plain Python."""

import random

import pytest

from launcher.engine.packing import Input, Packer
from launcher.engine.sliding_window import sliding_windows
from launcher.mesh.shapes import PAGE, WorkShape


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_every_token_runs_once_and_sees_only_its_own_input(is_dynamic):
    chance = random.Random(0)
    for _ in range(60):
        capacity = chance.choice([128, 512, 1024])
        pages = capacity // PAGE + chance.choice([0, 0, 5])
        shape = WorkShape(chance.choice([1, 4, 16]), capacity, pages, chance.choice([256, 512]))
        windows = (None, chance.choice([1, 7, 65, 256]))
        replicas = chance.randint(1, 3)
        lengths = [chance.choice([1, 3, 64, capacity, chance.randint(1, capacity)]) for _ in range(12)]
        inputs = [Input(index, [0] * length, chance.randint(1, length)) for index, length in enumerate(lengths)]
        packer = Packer(shape, windows, replicas, is_dynamic)
        contents = {}  # of each page of each pool
        reached = [0] * len(inputs)
        outputs = [[] for _ in inputs]
        for chunks in packer.steps(inputs):
            assert is_dynamic or packer.step_shape(chunks)
            for replica in range(replicas):
                own = [chunk.stop - chunk.start for chunk in chunks if chunk.replica == replica]
                assert len(own) <= shape.max_seqs and sum(own) <= shape.prefill_rows
            for chunk in chunks:
                index = chunk.input.index
                assert chunk.start == reached[index] < chunk.stop
                reached[index] = chunk.stop
                outputs[index] += range(chunk.outputs.start, chunk.outputs.stop)
                for kind, table in enumerate(packer.block_tables(chunk)):
                    assert max(table) < shape.pool_pages(windows[kind])
                    for page in range(chunk.start // PAGE, len(table)):
                        contents[chunk.replica, kind, table[page]] = index, page
            for chunk in chunks:  # a step stores all its keys before it attends
                for kind, table in enumerate(packer.block_tables(chunk)):
                    oldest = max(0, chunk.start - (windows[kind] or capacity) + 1)
                    for page in range(oldest // PAGE, len(table)):
                        assert contents[chunk.replica, kind, table[page]] == (chunk.input.index, page)
        assert reached == lengths
        assert outputs == [list(range(each.num_outputs)) for each in inputs]


def test_inputs_spread_over_the_replicas():
    packer = Packer(WorkShape.holding(4, 128), (None,), 3, True)
    (chunks,) = packer.steps(Input(index, [0] * 5, 5) for index in range(6))
    assert [chunk.replica for chunk in chunks] == [0, 1, 2, 0, 1, 2]


def test_windows_score_each_token_but_the_first_once():
    for context in range(1, 9):
        for stride in range(1, context + 1):
            for length in range(30):
                windows = list(sliding_windows(length, context, stride))
                scored = [token for window in windows for token in range(window.first_scored, window.stop)]
                assert scored == list(range(1, length))
                for number, window in enumerate(windows):
                    assert number * stride == window.start < window.first_scored
                    assert window.stop - 1 - window.start <= context  # the last token is only predicted

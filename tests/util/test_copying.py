"""Copies between arrays of different strides."""

import numpy as np
import pytest

from launcher.util.copying import copy_values
from tests.tiny import DTYPES


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_copying_between_layouts_keeps_every_value(dtype):
    random = np.random.default_rng(0)
    for rows, columns in [(1, 1), (513, 257), *random.integers(1, 1200, (5, 2))]:
        values = random.normal(size=(columns + 3, 2 * rows)).astype(dtype)
        for source in (values.T[:rows, 3:], values.T[::2, 3:], values):
            target = np.zeros((len(source), source.shape[1] + 5), dtype)
            copy_values(source, target[:, 5:])
            np.testing.assert_array_equal(target, np.pad(source, ((0, 0), (5, 0))))

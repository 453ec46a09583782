"""Rounding by the inputs' statistics, against float64 and against rounding to the nearest."""

import jax
import numpy as np
import pytest

from launcher.devices.cpu import usable_cores
from launcher.loader.calibrated import CalibratedRounding
from launcher.loader.gptq import round_with_feedback
from launcher.loader.statistics import InputStatistics
from launcher.model.kernels.cpu.calls import CpuKernels
from launcher.model.kernels.xla.calls import XlaKernels
from launcher.model.rounding import round_matrix
from launcher.model.weights import Linear
from launcher.storage import INT4, INT8, STORAGES

INPUTS, OUTPUTS = 200, 70
ZEROS, ONES = np.zeros(INPUTS, "f"), np.ones(INPUTS, "f")
MATRIX = np.random.default_rng(1).normal(0, 0.1, (INPUTS, OUTPUTS)).astype("f")


def correlated_rows(seed, count):
    """Inputs as these models have them: a few common factors, and in a few features a huge constant."""
    loadings = np.random.default_rng(0).normal(size=(8, INPUTS))
    random = np.random.default_rng(seed)
    rows = random.normal(size=(count, 8)) @ loadings + random.normal(0, 0.3, (count, INPUTS))
    rows[:, ::50] += 1000
    return np.float32(rows)


def statistics_of(rows, outliers=None, block=128):
    statistics = InputStatistics(INPUTS, block)
    for part in np.split(rows, 4):
        statistics.add(part, rows[:0] if outliers is None else outliers)
    return statistics


def as_floats(integers, scales):
    return (integers * np.float64(scales)[:, None]).reshape(-1, OUTPUTS)[:INPUTS]


def test_statistics_keep_their_digits_under_a_large_mean():
    rows = correlated_rows(2, 2000)
    statistics = statistics_of(rows)
    exact = np.cov(np.float64(rows).T, bias=True)
    np.testing.assert_allclose(statistics.mean, np.float64(rows).mean(0), atol=1e-4)
    np.testing.assert_allclose(statistics.deviation**2, exact.diagonal(), rtol=0.02)
    np.testing.assert_allclose(statistics.covariance(1), exact[128:, 128:], atol=0.01 * exact.max())
    with_outliers = statistics_of(rows, outliers=100 * rows[:1])
    np.testing.assert_array_equal(with_outliers.mean, statistics.mean)
    assert (with_outliers.deviation[::50] > 100 * statistics.deviation[::50]).all()


@pytest.mark.parametrize("storage", [INT8, INT4], ids=["int8", "int4"])
def test_feedback_shrinks_the_error_of_unseen_inputs_on_any_number_of_threads(monkeypatch, storage):
    statistics = statistics_of(correlated_rows(2, 1000))
    unseen = correlated_rows(3, 200) - statistics.mean
    nearest = as_floats(*round_matrix(MATRIX, storage, ZEROS, ONES, 1))
    fed_back = as_floats(*round_with_feedback(MATRIX, storage, ZEROS, ONES, statistics, 1))
    assert np.std(unseen @ (fed_back - MATRIX)) < 0.5 * np.std(unseen @ (nearest - MATRIX))
    monkeypatch.setattr("launcher.loader.gptq.TILE_COLUMNS", 32)
    alone, together = (round_with_feedback(MATRIX, storage, ZEROS, ONES, statistics, threads) for threads in (1, 3))
    jax.tree.map(np.testing.assert_array_equal, alone, together)


def test_unrelated_inputs_leave_the_nearest_integers():
    statistics = InputStatistics(INPUTS, 64)
    statistics.add(np.float32([*np.eye(INPUTS), *-np.eye(INPUTS)]), np.zeros((0, INPUTS), "f"))
    fed_back = round_with_feedback(MATRIX, INT4, ZEROS, ONES, statistics, 1)
    jax.tree.map(np.testing.assert_array_equal, fed_back, round_matrix(MATRIX, INT4, ZEROS, ONES, 1))


@pytest.mark.parametrize("kind", [lambda: CpuKernels(usable_cores()), XlaKernels], ids=["numba", "jax"])
def test_neither_a_constant_input_nor_a_first_position_swamps_the_rest(kind):
    kernels = kind()
    rows = correlated_rows(3, 20)
    rows[0, 7] = 3000
    statistics = statistics_of(correlated_rows(2, 1000), outliers=rows[:1])
    bias = np.linspace(-1, 1, kernels.padded_outputs(OUTPUTS), dtype="f")
    plain = Linear(MATRIX, bias, INPUTS, OUTPUTS, STORAGES["float32"])
    layer = CalibratedRounding(plain, statistics, kernels).linear(INT8)
    errors = jax.jit(kernels.linear)(rows, layer, np.int32([20])) - (np.float64(rows) @ MATRIX + bias[:OUTPUTS])
    nearest_errors = rows @ (as_floats(*round_matrix(MATRIX, INT8, ZEROS, ONES, 1)) - MATRIX)
    assert np.std(errors[1:]) < 0.1 * np.std(nearest_errors[1:])
    assert np.std(errors[0]) < 0.3 * np.std(nearest_errors[0])

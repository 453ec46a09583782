"""A CPU kernel's signature refuses what its machine code would misread."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from launcher.devices.cpu import usable_cores
from launcher.model.kernels.cpu import signatures
from launcher.model.kernels.cpu.calls import CpuKernels
from launcher.model.weights import LayerNorm, Linear
from launcher.storage import STORAGES

ONE_ROW = np.int32([1])


@pytest.fixture
def cpu():
    return CpuKernels(usable_cores())


@pytest.fixture
def layer(cpu):
    matrix = np.ones((8, 5), np.float32)
    return Linear(cpu.pack([((0, 0), matrix)], 8, 5, matrix.dtype), np.zeros(64, "f"), 8, 5, STORAGES["float32"])


@pytest.mark.parametrize(
    ("x", "changes", "message"),
    [
        (np.ones((1, 9), "f"), {}, "takes 8 inputs, but got 9"),
        (np.ones((1, 9), "f"), {"inputs": 9}, r"weight as uint32\[\d+, 9, \d+, 1\]"),
        (np.ones((1, 8), "e"), {}, r"x as float32\[1, 8\], but got float16\[1, 8\]"),
        (np.ones((1, 8), "f"), {"bias": np.zeros(5, "f")}, r"bias as float32\[64\], but got float32\[5\]"),
        (np.ones((1, 8), "f"), {"storage": STORAGES["bfloat16"]}, "linear_float32_by_bfloat16 takes weight as uint16"),
    ],
)
def test_a_wrong_shape_or_type_stops_the_tracing(cpu, layer, x, changes, message):
    with pytest.raises(TypeError, match=message):
        jax.eval_shape(cpu.linear, x, replace(layer, **changes), ONE_ROW)


def test_a_norm_of_another_width_stops_the_tracing(cpu):
    norm = LayerNorm(np.ones(7, "f"), np.ones(8, "f"))
    with pytest.raises(TypeError, match=r"scale as float32\[8\]"):
        jax.eval_shape(lambda x: cpu.normalize(x, norm, 1e-5, ONE_ROW), np.ones((1, 8), "f"))


def test_arrays_of_the_host_are_checked_too(cpu, layer):
    with pytest.raises(TypeError, match=r"source as float32\[2, 2\], but got float64"):
        cpu.pack([((0, 0), np.ones((2, 2)))], 2, 2, np.dtype("f"))
    with pytest.raises(TypeError, match="means in row-major order"):
        cpu.quantize(layer, STORAGES["int8"], np.zeros(16, "f")[::2], np.ones(8, "f"))


def test_buffers_go_by_name_in_any_order():
    signature = signatures.NORMALIZE
    sizes = {"width": 3, "rows": 2}
    arrays = {"bias": np.zeros(3, "f"), "scale": np.ones(3, "f"), "x": np.ones((2, 3), "f"), "epsilon": np.float32(1)}
    ordered = signature.ordered_arrays(signature.inputs, arrays, sizes)
    assert [id(array) for array in ordered] == [id(arrays[name]) for name in ("epsilon", "x", "scale", "bias")]
    assert signature.ordered_sizes(sizes) == [2, 3]
    with pytest.raises(TypeError, match="takes the buffers"):
        signature.ordered_arrays(signature.inputs, arrays | {"gain": arrays["scale"]}, sizes)

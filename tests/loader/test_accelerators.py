"""Loading for the accelerators' kernels: the type that `auto` takes, and the work on several threads."""

import tracemalloc
from dataclasses import replace

import jax
import numpy as np
import pytest

from launcher.checkpoints.tensor import sliceable
from launcher.loader.placement import Placement
from launcher.loader.precision import best_type, exact_types
from launcher.loader.statistics import InputStatistics
from launcher.loader.weights import WeightLoader
from launcher.mesh.calibration import CalibrationSize
from launcher.mesh.memory import RUNTIME_BYTES, Footprint
from launcher.model.kernels.xla.calls import XlaKernels
from launcher.model.kernels.xla.products import Arithmetic
from launcher.runtime.process_group import ProcessGroup
from tests.opening import opened
from tests.tiny import DTYPES, make_tiny

TPU, T4, H100 = ("bfloat16",), ("float16",), ("bfloat16", "float16")
FITS_BOTH, FITS_FLOAT16, FITS_BFLOAT16 = 0.75, 1 + 2**-10, 2**-30


def loaded(spec, tensors, kernels, precision="auto", shards=1, placement=None, statistics=None):
    placement = placement or Placement(jax.make_mesh((1, shards), ("data", "model")))
    return WeightLoader(spec, tensors, precision, placement, kernels, ProcessGroup(), statistics).load(lambda _: None)


@pytest.mark.parametrize(
    ("stored", "last_value", "native_types", "kept"),
    [
        ("float16", FITS_BOTH, TPU, "bfloat16"),
        ("float16", FITS_FLOAT16, TPU, "float16"),
        ("float16", FITS_BOTH, H100, "float16"),
        ("bfloat16", FITS_BOTH, T4, "float16"),
        ("bfloat16", FITS_BFLOAT16, T4, "bfloat16"),
        ("bfloat16", 2**20, T4, "bfloat16"),
        ("float32", FITS_BOTH, T4, "float16"),
        ("float32", FITS_BFLOAT16, T4, "bfloat16"),
        ("float32", 1 + 2**-20, TPU, "float32"),
    ],
)
def test_auto_takes_the_devices_own_type_where_that_is_exact(tmp_path, stored, last_value, native_types, kept):
    tiny = make_tiny(tmp_path, layers=1, dtype=stored)
    matrix = (np.random.default_rng(0).integers(-100, 100, (48, 192)) / 64).astype(DTYPES[stored])
    matrix[-1, -1] = last_value
    tiny.tensors["transformer.h.0.mlp.c_fc.weight"] = matrix
    preflight = opened(tiny.save())
    weights = loaded(preflight.spec, preflight.tensors, XlaKernels(Arithmetic(native_types)))
    placed = np.asarray(weights.layers[0].mlp.up_proj.weight)
    assert placed.dtype.name == kept
    np.testing.assert_array_equal(placed.astype(np.float32), matrix.astype(np.float32))


def test_processes_keep_16_bits_if_only_one_fits_the_devices_type():
    first, second = (exact_types([np.full((2, 2), value, np.float32)], T4) for value in (FITS_BOTH, FITS_BFLOAT16))
    assert best_type(first & second, T4) == "bfloat16"


@pytest.mark.parametrize(("family", "precision"), [("gpt2", "bfloat16"), ("gptj", "auto"), ("gptj", "int4")])
def test_threads_change_no_value(tmp_path, monkeypatch, family, precision):
    preflight = opened(make_tiny(tmp_path, family))
    alone = loaded(preflight.spec, preflight.tensors, XlaKernels(), precision, shards=3)
    monkeypatch.setattr("launcher.checkpoints.computed._RUN_ITEMS", 200)
    monkeypatch.setattr("launcher.model.rounding._TILE_COLUMNS", 20)
    together = loaded(preflight.spec, preflight.tensors, XlaKernels(loading_threads=8), precision, shards=3)
    jax.tree.map(np.testing.assert_array_equal, alone, together)


def blank_statistics(spec):
    """Statistics of the size that calibration makes."""
    block = CalibrationSize.of(spec, 1).block
    parts = ("query", "attention_out", "mlp_in", "mlp_out")
    names = ["embedding", *(f"layers.{layer}.{part}" for layer in range(spec.layers) for part in parts)]
    return {(name, 0): InputStatistics(spec.tensors()[f"{name}.weight"].shape[0], block) for name in names}


@pytest.mark.parametrize("precision", ["auto", "float16", "int8"])
def test_the_hosts_memory_stays_within_the_plans_estimate(tmp_path, monkeypatch, precision):
    monkeypatch.setenv("LAUNCH_THREADS", "4")
    sizes = {"layers": 6, "windows": (None,) * 6, "width": 512, "mlp_width": 2048, "vocab_size": 8192}
    spec = replace(opened(make_tiny(tmp_path)).spec, **sizes)

    def read(box):
        return np.full([part.stop - part.start for part in box], 0.1, np.float32)

    tensors = {name: sliceable(tmp_path, each.shape, np.float32, read) for name, each in spec.tensors().items()}
    placement = Placement(jax.make_mesh((1, 1), ("data", "model")))
    monkeypatch.setattr(placement, "_stacked", lambda *_: 0)  # as if the blocks had left for a card
    tracemalloc.start()
    try:
        statistics = blank_statistics(spec) if precision == "int8" else None
        loaded(spec, tensors, XlaKernels(loading_threads=4), precision, placement=placement, statistics=statistics)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    estimate = Footprint(spec, dict.fromkeys(tensors, 4), precision).host_peak_while_loading() - RUNTIME_BYTES["cpu"]
    assert estimate / 2 < peak < estimate

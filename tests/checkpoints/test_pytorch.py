"""PyTorch's files, zip and legacy."""

import os

import numpy as np
import pytest

import launcher
from launcher import InputError
from tests.opening import check_predictions, headers
from tests.originals import damaged_versions
from tests.tiny import make_tiny
from tests.torch_files import save_torch


@pytest.mark.parametrize("legacy", [False, True])
def test_pytorch_files(tmp_path, legacy):
    tiny = make_tiny(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    buffers = {
        "transformer.h.0.attn.bias": np.ones((1, 1, 4, 4), "f"),
        "lm_head.weight": tiny.tensors["transformer.wte.weight"],
    }
    save_torch(tiny.tensors | buffers, tmp_path / "pytorch_model.bin", legacy)
    check_predictions(tiny)
    assert launcher.load(tiny).executor.weights.head is None  # the stored copy of a tied head takes no memory


@pytest.mark.parametrize("legacy", [False, True])
def test_a_pickle_runs_no_code(tmp_path, legacy):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_torch({"weight": Trap()}, tmp_path / "pytorch_model.bin", legacy)
    with pytest.raises(InputError, match="no state dict"):
        headers(tmp_path / "pytorch_model.bin")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("legacy", [False, True])
def test_a_damaged_pytorch_file_is_refused_or_stays_in_bounds(tmp_path, legacy):
    path, refused = tmp_path / "pytorch_model.bin", 0
    save_torch({"a": np.ones((2, 3), "f"), "b": np.ones(4, "f")}, path, legacy)
    for _ in damaged_versions(path, 2000):
        try:
            assert all(tensor.read().shape == tensor.shape for tensor in headers(path).values())
        except InputError:
            refused += 1
    assert 500 < refused < 2000

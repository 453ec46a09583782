"""Remote files, on a web server on loopback."""

import io
import random

import h5py
import numpy as np
import pytest

from launcher import InputError
from launcher.checkpoints.containers import Checkpoint
from launcher.checkpoints.folders import PlainFolder
from launcher.checkpoints.remote import RemotePath
from tests.opening import packed_flax
from tests.torch_files import save_torch


def test_an_open_file_reads_as_a_local_one_through_failed_requests(tmp_path, storage):
    chance = random.Random(0)
    content = chance.randbytes(100_000)
    (tmp_path / "a.bin").write_bytes(content)
    local = io.BytesIO(content)
    with RemotePath.parse(f"{storage.address}/a.bin").open() as remote:
        for _ in range(100):
            place = chance.randrange(110_000)
            size = chance.choice([-1, 0, 1, 4096, 40_000])
            assert remote.seek(place) == local.seek(place)
            assert remote.read(size) == local.read(size)
            assert remote.tell() == local.tell()
    assert storage.reads > 40  # so some have failed


def test_a_server_that_ignores_ranges_is_refused(tmp_path, storage, monkeypatch):
    (tmp_path / "a.bin").write_bytes(bytes(100_000))
    path = RemotePath.parse(f"{storage.address}/a.bin")
    monkeypatch.setattr(path.fs, "cat_file", lambda *_, **__: bytes(100_000))
    with path.open() as remote, pytest.raises(InputError, match="does not give parts of files"):
        remote.read(8)


@pytest.mark.parametrize("name", ["a.bin", "a.h5", "a.msgpack"])
def test_formats_whose_headers_are_found_by_seeking(tmp_path, storage, name):
    arrays = {key: np.random.default_rng(seed).random((90, 90), "f") for seed, key in enumerate("ab")}
    save_torch(arrays, tmp_path / "a.bin")
    (tmp_path / "a.msgpack").write_bytes(packed_flax(arrays))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(arrays)
    tensors = Checkpoint(PlainFolder(RemotePath.parse(storage.address)), name).tensors
    np.testing.assert_equal({key: tensor.read() for key, tensor in tensors.items()}, arrays)

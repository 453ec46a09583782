"""Shard indices, and files that are not weights."""

import pytest

from launcher import InputError
from tests.opening import check_predictions, opened, shard
from tests.tiny import make_tiny


def test_sharded_safetensors(tmp_path):
    tiny = make_tiny(tmp_path)
    shard(tiny)
    check_predictions(tiny)
    (tmp_path / "model-1.safetensors").unlink()
    with pytest.raises(InputError, match=r"model-1\.safetensors is missing"):
        opened(tiny)


def test_an_index_cannot_lead_out_of_its_folder(tmp_path):
    tiny = make_tiny(tmp_path / "inner")
    (tiny.folder / "model.safetensors").rename(tmp_path / "model.safetensors")
    (tiny.folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../model.safetensors"}}')
    with pytest.raises(InputError, match="in the same folder"):
        opened(tiny)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"", "in no format"),
        (None, "cut short"),
        (b"\x28\xb5\x2f\xfd....", "Unpack it"),
    ],
)
def test_files_that_are_not_weights(tmp_path, content, message):
    path = make_tiny(tmp_path).folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-5] if content is None else content)
    with pytest.raises(InputError, match=f"model.safetensors.*{message}"):
        opened(tmp_path)

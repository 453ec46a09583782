"""Weights that change while they are read, and weights that are damaged where no header shows it."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

import h5py
import numpy as np
import pytest

import launcher
from launcher import InputError
from launcher.checkpoints.identity import files_digest, values_digest
from launcher.checkpoints.pinned import PinnedFile
from launcher.engine.startup import start_model
from tests.command import launch
from tests.opening import (
    check_predictions,
    converted,
    headers,
    needs_orbax,
    opened,
    packed_flax,
    shard,
    without_weights,
)
from tests.originals import flax_tree, save_as_gpt_neo
from tests.tiny import make_tiny
from tests.torch_files import save_torch

CHANGED = "changed while it was being read"


def saved_as(kind, folder, seed=0):
    tiny = make_tiny(folder.with_name(f"{folder.name}-source"), "gptj" if kind == "mtj" else "gpt_neo", seed=seed)
    if kind in ("mtj", "orbax"):
        return converted(tiny, folder, kind)
    if kind == "bundle":
        return save_as_gpt_neo(tiny, folder).parent
    if kind == "sharded":
        shard(tiny)
    elif kind == "torch":
        save_torch(without_weights(tiny).tensors, tiny.folder / "pytorch_model.bin")
    elif kind == "flax":
        (without_weights(tiny).folder / "flax_model.msgpack").write_bytes(packed_flax(flax_tree(tiny)))
    elif kind == "keras":
        with h5py.File(without_weights(tiny).folder / "tf_model.h5", "w") as file:
            for name, array in tiny.tensors.items():
                file.create_dataset(name, data=array, fletcher32=True)
    elif kind == "ocdbt":
        import orbax.checkpoint as orbax

        orbax.PyTreeCheckpointer().save(without_weights(tiny).folder / "params", flax_tree(tiny))
    return tiny.folder.rename(folder)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def renamed_over(old, new):
    for path in files_in(new):
        (target := old / path.relative_to(new)).parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)


def rewritten_with_the_old_date(old, new):
    for path in files_in(old):
        status = path.stat()
        path.write_bytes((new / path.relative_to(old)).read_bytes())
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncated(old, _new):
    for path in files_in(old):
        os.truncate(path, 100)


def deleted(old, _new):
    shutil.rmtree(old)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        *(("safetensors", change) for change in (renamed_over, rewritten_with_the_old_date, truncated, deleted)),
        *((kind, renamed_over) for kind in ("sharded", "torch", "flax", "keras", "bundle", "mtj", "orbax")),
        pytest.param("ocdbt", renamed_over, marks=needs_orbax),
    ],
)
def test_a_save_during_loading_stops_the_run(tmp_path, kind, change):
    old, new = saved_as(kind, tmp_path / "old"), saved_as(kind, tmp_path / "new", seed=1)
    preflight = opened(old)
    preflight.tensors["embedding.weight"].read()
    change(old, new)
    with pytest.raises(InputError, match=CHANGED):
        start_model(preflight)


def test_values_that_were_read_outlive_their_file(tmp_path):
    tiny = make_tiny(tmp_path, vocab=20_000)
    values = headers(tmp_path / "model.safetensors")["transformer.wte.weight"].read()
    os.truncate(tmp_path / "model.safetensors", 0)
    np.testing.assert_array_equal(values, tiny.tensors["transformer.wte.weight"])


# Swaps two folders' files once some of the weights have been read.
SWAPPING = """
import os, sys
from launcher.checkpoints.extent import _Extent
from launcher.cli.app import main
read, calls, (new, old) = _Extent.read, iter(range(10**6)), (sys.argv.pop(), sys.argv.pop())
def read_and_swap(*arguments):
    if next(calls) == 5:
        os.replace(new, old)
    return read(*arguments)
_Extent.read = read_and_swap
main()
"""


@pytest.mark.parametrize("scheme", ["file", "http", "gs", "s3"])
def test_convert_writes_no_mix_from_any_storage(tmp_path, storage, scheme):
    if scheme in ("gs", "s3") and not find_spec({"gs": "gcsfs", "s3": "s3fs"}[scheme]):
        pytest.skip("its extra is not installed")
    old, new = make_tiny(tmp_path / "bucket/run"), make_tiny(tmp_path / "new", seed=1)
    place = {"file": old.folder, "http": f"{storage.address}/bucket/run"}.get(scheme, f"{scheme}://bucket/run")
    arguments = ("convert", "--config", place, "--to", "safetensors", "--output", tmp_path / "out")
    files = (each.folder / "model.safetensors" for each in (old, new))
    result = launch(*arguments, *files, start=[sys.executable, "-c", SWAPPING], status=2, **storage.settings)
    assert f"model.safetensors {CHANGED}" in result.stderr
    assert not list(tmp_path.glob("*out*"))


@pytest.mark.parametrize("kind", ["torch", "mtj", "keras"])
def test_zeros_inside_a_tensor_fail_its_checksum_on_any_mesh_and_in_convert(tmp_path, kind):
    folder = saved_as(kind, tmp_path / "model")
    largest = max(files_in(folder), key=lambda path: path.stat().st_size)
    with largest.open("r+b") as file:
        file.seek(re.search(rb"(?:...[\x3b-\x3e\xbb-\xbe]){32}", file.read(), re.DOTALL).start())  # small floats
        file.write(bytes(64))
    for options in ({}, {"devices": "cpu:3", "mesh": "model:3"}):
        with pytest.raises(InputError, match=f"{largest.name}.*damaged"):
            launcher.load(folder, **options)
    arguments = ("convert", "--config", folder, "--to", "safetensors", "--output", tmp_path / "out")
    assert "damaged" in launch(*arguments, status=2).stderr


@pytest.mark.skipif(not find_spec("torch"), reason="torch is not installed")
def test_torchs_own_files_with_and_without_checksums_and_as_views_of_one_storage(tmp_path):
    folders = [make_tiny(tmp_path / name) for name in ("unchecked", "flat")]
    script = """
import sys, torch, safetensors.torch
state = safetensors.torch.load_file(sys.argv[1] + "/model.safetensors")
parts = torch.cat([each.ravel() for each in state.values()]).split([each.numel() for each in state.values()])
views = {name: part.view(state[name].shape) for name, part in zip(state, parts)}
torch.save(views, sys.argv[2] + "/pytorch_model.bin")
torch.serialization.set_crc32_options(False)
torch.save(state, sys.argv[1] + "/pytorch_model.bin")
"""
    subprocess.run([sys.executable, "-c", script, *folders], check=True)
    for tiny in folders:
        check_predictions(without_weights(tiny))
    with (tmp_path / "flat/pytorch_model.bin").open("r+b") as file:
        file.seek(200_000)
        file.write(bytes(1024))
    with pytest.raises(InputError, match="fails its checksum"):
        check_predictions(folders[1])


def test_a_matrix_is_read_once_however_many_devices_share_it(tmp_path, monkeypatch):
    folder, read, sizes = saved_as("torch", tmp_path / "model"), PinnedFile.read, []

    def counted(file, start, stop):
        sizes.append(stop - start)
        return read(file, start, stop)

    monkeypatch.setattr(PinnedFile, "read", counted)
    launcher.load(folder, devices="cpu:4", mesh="model:4")
    assert 0.9 < sum(sizes) / (folder / "pytorch_model.bin").stat().st_size < 1.05


def test_copies_have_one_digest_and_any_other_value_changes_it(tmp_path):
    def digests(folder):
        preflight = opened(folder)
        return files_digest(preflight.source), values_digest(*preflight.base, None)

    tiny = make_tiny(tmp_path / "first")
    for index, (name, array) in enumerate(tiny.tensors.items()):
        tiny.tensors[name] = (np.arange(array.size, dtype="f") + index).reshape(array.shape)
    files, values = digests(tiny.save())
    assert values == "25627d1090e1833a72ba74eef3590781"  # the records of result files hold it
    assert digests(tiny) == (files, values)
    assert digests(shutil.copytree(tiny, tmp_path / "copy"))[1] == values
    tiny.tensors["transformer.h.1.attn.c_attn.weight"][17, 101] += 1
    assert not {files, values} & set(digests(tiny.save()))

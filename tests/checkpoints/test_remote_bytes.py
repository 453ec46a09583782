"""Counts what a server sends: each byte of a checkpoint goes once to each host, and is dropped once it is placed."""

import random
import struct
import weakref
import zipfile
from collections import defaultdict

import h5py
import jax
import numpy as np
import pytest

from launcher import InputError
from launcher.checkpoints import remote_bytes
from launcher.checkpoints.checksum import checks_deferred
from launcher.checkpoints.formats import ggml, gguf, torch_file
from launcher.checkpoints.remote_bytes import RemoteBytes
from launcher.loader.placement import Placement
from launcher.loader.weights import WeightLoader
from launcher.mesh.memory import most_weights_loading
from launcher.model.kernels.xla.calls import XlaKernels
from launcher.model.kernels.xla.products import Arithmetic
from launcher.runtime.process_group import ProcessGroup
from tests.adapters import random_lora, save_adapter
from tests.ggml_files import save_ggml
from tests.gpt_neox_files import save_native
from tests.opening import converted_here, opened, packed_flax, shard, without_weights
from tests.originals import flax_tree, save_as_gpt_neo
from tests.tiny import make_tiny
from tests.torch_files import save_torch

DESCRIPTIONS = (".json", ".yml", "latest", "checkpoint", "_METADATA", ".zarray")


def saved(kind, bucket):
    """A checkpoint of one layer, as the path to give for it."""
    folder = bucket / "run"
    family = {"mtj": "gptj", "torch": "gptj", "neox": "gpt_neox", "neox sequential": "gpt_neox", "bundle": "gpt_neo"}
    sizes = {} if kind == "bundle" else {"layers": 1, "heads": 8, "head_dim": 8, "vocab": 512}
    if kind == "ggml":  # which holds a token for each row
        del sizes["vocab"]
    source = make_tiny(bucket / "source", family.get(kind, "gpt2"), **sizes)
    if kind == "mtj":
        return converted_here(source, folder, "mtj", shards=2)
    if kind == "orbax":
        return converted_here(source, folder, "orbax")
    if kind == "gguf":
        return converted_here(source, bucket / "a.gguf", "gguf", dtype="q8_0")
    if kind == "ggml":
        save_ggml(source, bucket / "a.ggml", kind=8)
        return bucket / "a.ggml"
    if kind == "bundle":
        return save_as_gpt_neo(source, folder).parent
    if kind.startswith("neox"):
        return save_native(source, folder, pipeline=kind == "neox").parent
    if kind == "dora":
        tensors, _ = random_lora(source, dora=True)
        save_adapter(source.folder, tensors, base_model_name_or_path=".", use_dora=True)
    elif kind == "safetensors":
        source.tensors["lm_head.weight"] = source.tensors["transformer.wte.weight"]  # which the loader compares
        shard(source)
    elif kind == "ocdbt":
        orbax = pytest.importorskip("orbax.checkpoint")
        orbax.PyTreeCheckpointer().save(without_weights(source).folder / "params", flax_tree(source))
    elif kind == "flax":
        (without_weights(source).folder / "flax_model.msgpack").write_bytes(packed_flax(flax_tree(source)))
    elif kind == "keras":
        with h5py.File(without_weights(source).folder / "tf_model.h5", "w") as file:
            for name, array in source.tensors.items():
                file.create_dataset(name, data=array, fletcher32=True)
    else:
        path = without_weights(source).folder / "pytorch_model.bin"
        save_torch(source.tensors, path, legacy=kind == "legacy torch", one_storage=kind == "one storage")
    return source.folder


def address_of(storage, path):
    storage.is_flaky = False
    storage.has_tags = True
    return f"{storage.address}/{path.relative_to(storage.root)}"


def load(preflight, data=1, model=1, own=None):
    """The weights on a mesh. With `own`, it loads as a host that has only those shards, and places nothing."""
    placement = Placement(jax.make_mesh((data, model), ("data", "model")))
    if own is not None:
        placement.own = {shard: placement.own[shard] for shard in own}
        placement.place = lambda make: [make(shard) for shard in own] and None
    kernels = XlaKernels(Arithmetic(("bfloat16", "float16")))
    return WeightLoader(preflight.spec, preflight.tensors, "auto", placement, kernels, ProcessGroup()).load(id)


def times_sent(storage):
    """For each byte of the weight files that were asked for, how often it was sent since the last call."""
    counts = {}
    for path, start, stop in storage.served:
        if not path.name.endswith(DESCRIPTIONS):
            counts.setdefault(path, np.zeros(path.stat().st_size, int))[start:stop] += 1
    storage.served.clear()
    return np.concatenate(list(counts.values()))


@pytest.mark.parametrize(
    "kind",
    [
        *("safetensors", "torch", "legacy torch", "one storage", "flax", "keras", "bundle", "mtj"),
        *("neox", "neox sequential", "orbax", "ocdbt", "gguf", "ggml", "dora"),
    ],
)
def test_each_byte_is_sent_once_to_each_host(storage, kind):
    path = saved(kind, storage.root / "bucket")
    address = address_of(storage, path)
    weights = load(opened(address), data=2, model=3)
    assert times_sent(storage).max() == 1
    jax.tree.map(np.testing.assert_array_equal, weights, load(opened(path), data=2, model=3))
    for own in (range(8), range(4, 8)):
        load(opened(address), model=8, own=own)
        assert times_sent(storage).max() == 1
    target = ("mtj", {"shards": 8}) if kind in ("mtj", "torch") else ("safetensors", {})
    converted_here(address, storage.root / "out", target[0], **target[1])
    assert times_sent(storage).max() == 1


def test_a_host_fetches_only_its_own_ranks(storage):
    load(opened(address_of(storage, saved("mtj", storage.root / "bucket"))), model=2, own=[1])
    assert 0.5 < times_sent(storage).mean() < 0.8  # with the other's headers, and the vectors that are sums


@pytest.mark.parametrize("one_storage", [False, True])
def test_downloads_stay_in_memory_only_while_their_matrices_load(storage, monkeypatch, one_storage):
    tiny = make_tiny(storage.root / "bucket/run", layers=5, head_dim=32)
    save_torch(tiny.tensors, without_weights(tiny).folder / "pytorch_model.bin", one_storage=one_storage)
    preflight = opened(address_of(storage, tiny.folder))
    made = []
    totals = []

    def counted(size):
        buffer = np.empty(size, np.uint8)
        made.append((weakref.ref(buffer), size))
        totals.append(sum(size for reference, size in made if reference() is not None))
        return buffer

    monkeypatch.setattr(remote_bytes, "byte_buffer", counted)
    load(preflight, model=2, own=range(2))
    budget = 4 * most_weights_loading(preflight.spec)  # what the planner sets aside: an eighth of this model
    assert max(totals) < 2 * budget  # a finished matrix is let go a moment after the next starts
    assert not any(reference() is not None for reference, _ in made)


def test_damage_to_one_storage_of_many_views_stops_a_load_and_a_conversion(tmp_path):
    folder = saved("one storage", tmp_path)
    with zipfile.ZipFile(path := folder / "pytorch_model.bin") as archive, path.open("r+b") as file:
        file.seek(archive.infolist()[1].header_offset + 50_001)
        file.write(struct.pack("f", 0))
    with pytest.raises(InputError, match="fails its checksum"):
        load(opened(folder))
    with pytest.raises(InputError, match="fails its checksum"):
        converted_here(folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="fails its checksum"), checks_deferred():
        opened(folder).tensors["final_norm.bias"].read()  # so the damage is in a gap


def test_any_ranges_are_right_and_none_in_memory_is_fetched_again():
    chance = random.Random(0)
    content = chance.randbytes(3000)
    counts = np.zeros(len(content), int)

    def read_range(start, stop):
        counts[start:stop] += 1
        return content[start:stop]

    remote = RemoteBytes(read_range)
    held = []
    for _ in range(300):
        start = chance.randrange(len(content))
        stop = min(len(content), start + chance.randrange(100))
        held.append(chance.choice([remote.read, remote.read_header])(start, stop))
        assert bytes(held[-1]) == content[start:stop]
    assert counts.max() == 1


@pytest.mark.parametrize("kind", ["gguf", "ggml", "torch", "neox", "neox sequential"])
def test_each_header_is_parsed_once(tmp_path, monkeypatch, kind):
    path = saved(kind, tmp_path)
    if kind == "torch":  # under another name, a file may carry its config
        path = (path / "pytorch_model.bin").rename(path / "last.ckpt")
    counts = defaultdict(int)
    for module, name in ((gguf, "_read_metadata"), (ggml, "_read_header"), (torch_file, "_open_zip")):
        parse = getattr(module, name)

        def counted(file, opened, parse=parse):
            counts[file.path.resolve()] += 1
            return parse(file, opened)

        monkeypatch.setattr(module, name, counted)
    opened(path)
    assert set(counts.values()) == {1}

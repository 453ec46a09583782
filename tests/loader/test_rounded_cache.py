import json
import logging
import os
import shutil
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pytest

import launcher
from launcher.checkpoints.remote import is_strong_tag
from launcher.checkpoints.tensor import Tensor
from launcher.loader.placement import Placement
from launcher.loader.rounded_cache import RoundedCache
from launcher.loader.tree_structure import build_tree
from launcher.model.kernels.xla.calls import XlaKernels
from launcher.runtime.process_group import ProcessGroup
from launcher.util.progress import silently
from tests.adapters import preflight_of, random_lora, save_adapter
from tests.command import launch
from tests.opening import converted_here
from tests.tiny import TOKENS, byte_tokenizer, make_tiny
from tests.weights_cache import own_weights_cache


@pytest.fixture
def folder(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "launcher")
    for name, value in own_weights_cache(tmp_path / "cache").items():
        monkeypatch.setenv(name, value)
    return tmp_path / "cache/weights"


def identity(config, **options):
    return preflight_of(config, **options).weights_identity()


@pytest.mark.parametrize(("family", "precision", "shards"), [("gpt2", "int8", 1), ("gptj", "int4", 3)])
def test_the_second_start_maps_the_same_bits_and_reads_no_value(
    tmp_path, folder, kernels, caplog, monkeypatch, family, precision, shards
):
    tiny = make_tiny(tmp_path, family, head_dim=16)
    first = launcher.load(tiny, precision=precision, devices="cpu:6", mesh=f"model:{shards}").executor.weights
    (path,) = folder.glob("*.launch")
    assert f"stored the rounded weights in {path}" in caplog.messages

    for reader in ("read", "pieces", "stream"):
        monkeypatch.delattr(Tensor, reader)
    other_run = {"devices": "cpu:6", "mesh": f"data:2,model:{shards}", "batch": 2, "context": 32}
    second = launcher.load(tiny, precision=precision, **other_run).executor.weights
    assert f"took the rounded weights from {path}" in caplog.messages
    assert len({line for line in caplog.messages if line.startswith("precision:")}) == 1
    assert jax.tree.structure(first) == jax.tree.structure(second)
    (mapping,) = (line for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line)
    start, stop = (int(address, 16) for address in mapping.split()[0].split("-"))
    for made, taken in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        assert (made.dtype, made.shape) == (taken.dtype, taken.shape)
        assert np.asarray(made).tobytes() == np.asarray(taken).tobytes()
        assert all(start <= each.data.unsafe_buffer_pointer() < stop for each in taken.addressable_shards)


def test_a_new_process_runs_an_entry_and_makes_a_damaged_one_again(tmp_path, folder):
    tiny = make_tiny(tmp_path, head_dim=16)
    command = ("predict", "--config", tiny, "--precision", "int8", "--format", "jsonl", "--logprobs", "--seed", 1, "a")
    first, second = launch(*command), launch(*command)  # the second traces nothing, so no call loads its kernels
    assert "took the rounded weights" in second.stderr
    assert json.loads(first.stdout)["logprobs"] == json.loads(second.stdout)["logprobs"]
    (path,) = folder.glob("*.launch")
    size = path.stat().st_size
    os.truncate(path, size // 2)
    launcher.load(tiny, precision="int8")
    assert path.stat().st_size == size


def rounds(name="model", precision="int8", shards=1, layout="xla", group=None):
    """Whether the cache has to round a stand-in for a model."""
    placement = Placement(jax.make_mesh((1, shards), ("data", "model")))
    kernels = XlaKernels()
    kernels.layout = layout
    calls = []

    def round_weights():
        calls.append(True)
        return [placement.place(lambda _: np.ones(3, np.float32))], Counter()

    RoundedCache(name, precision, placement, kernels, group or ProcessGroup()).load_or_round(round_weights, silently)
    return bool(calls)


def test_each_part_of_the_key_has_its_own_entry(folder, monkeypatch):
    for change in ({}, {"name": "other"}, {"precision": "int4"}, {"shards": 2}, {"layout": "other"}):
        assert [rounds(**change), rounds(**change)] == [True, False]
    monkeypatch.setattr("launcher.loader.rounded_cache.source_digest", lambda _: "edited")
    assert rounds()


@pytest.mark.parametrize("theirs", [None, "another rounding"])
def test_a_process_rounds_again_unless_the_others_have_the_same_rounding(folder, theirs):
    class WithPeer(ProcessGroup):
        def gather(self, value):
            return [value, theirs]

    assert [rounds(), rounds(), rounds(group=WithPeer())] == [True, False, True]


def test_what_cannot_be_cached_runs_and_says_so_in_one_line(folder, monkeypatch, caplog):
    assert rounds(name=None)
    monkeypatch.setenv("LAUNCH_WEIGHTS_CACHE_GB", "1e-8")
    assert rounds()
    monkeypatch.setenv("LAUNCH_WEIGHTS_CACHE_GB", "0")
    assert rounds()
    weak, large = caplog.messages
    assert "no version" in weak and "over its bound" in large
    assert not list(folder.glob("*.launch"))


def test_a_structure_can_name_only_our_own_dataclasses():
    for module, name in [("subprocess", "Popen"), ("launcher.util.cache", "Path"), ("launcher.errors", "InputError")]:
        with pytest.raises(TypeError):
            build_tree({"module": module, "class": name, "fields": {}}, [])


def test_the_identity_follows_the_files_the_config_and_the_adapter(tmp_path):
    tiny = make_tiny(tmp_path / "base")
    file = tiny.folder / "model.safetensors"
    seen = [identity(tiny)]
    assert identity(tiny.folder.rename(tmp_path / "moved")) == seen[0]
    (tmp_path / "moved").rename(tiny.folder)

    before = file.stat()
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    seen.append(identity(tiny))
    os.replace(shutil.copy2(file, tmp_path / "copy"), file)
    seen.append(identity(tiny))
    seen.append(identity(shutil.copytree(tiny.folder, tiny.folder / "checkpoint-5")))
    for change in ({"n_head": 2}, {"activation_function": "relu"}, {"eos_token_id": 7}):
        (tiny.folder / "config.json").write_text(json.dumps(tiny.config | change))
        seen.append(identity(tiny, checkpoint=file))

    adapter = save_adapter(tmp_path / "adapter", random_lora(tiny)[0])
    seen.append(identity(tiny, checkpoint=file, adapter=adapter))
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 8}')
    seen.append(identity(tiny, checkpoint=file, adapter=adapter))
    save_adapter(adapter, random_lora(tiny, seed=2)[0])
    seen.append(identity(tiny, checkpoint=file, adapter=adapter))
    assert None not in seen and len(set(seen)) == len(seen)


def test_the_identity_follows_the_tokenizers_size(tmp_path):
    tiny = make_tiny(tmp_path, vocab=TOKENS + 8)
    before = identity(tiny)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["added"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert identity(tiny) != before


def test_the_identity_follows_the_order_of_shards(tmp_path):
    run = converted_here(make_tiny(tmp_path / "tiny", "gptj", vocab=512), tmp_path / "run", "mtj", shards=2)
    before = identity(run)
    for old, new in [("shard_0", "spare"), ("shard_1", "shard_0"), ("spare", "shard_1")]:
        (run / "step_0" / old).rename(run / "step_0" / new)
    assert identity(run) != before


def test_a_remote_file_has_an_identity_only_with_a_strong_tag(tmp_path, storage):
    tiny = make_tiny(tmp_path / "bucket/run")
    address = f"{storage.address}/bucket/run"
    storage.is_flaky = False
    assert identity(address) is None
    storage.has_tags = True
    first = identity(address)
    assert first is not None and identity(address) == first
    tiny.save()
    assert identity(address) != first
    assert not is_strong_tag('W/"5e-1"')

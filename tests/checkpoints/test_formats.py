"""The containers of the original tools, damaged and whole, on disk and on a server."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import h5py
import numpy as np
import pytest

from launcher import InputError
from launcher.checkpoints.containers import Checkpoint
from launcher.checkpoints.folders import PlainFolder
from launcher.checkpoints.formats import mtj_shards, tf_bundle
from tests.command import SHARED, launch, launch_here, records, refusal, write_lines
from tests.opening import check_predictions, converted, headers, needs_orbax, opened, packed_flax, without_weights
from tests.originals import NEO_2_7B, damaged_versions, flax_tree, save_as_gpt_neo, write_bundle, write_json
from tests.tiny import FAMILIES, make_tiny


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gpt_neo_with_a_dead_bucket_and_a_foreign_pointer(tmp_path, dtype):
    tiny = make_tiny(tmp_path / "source", "gpt_neo", dtype=dtype)
    save_as_gpt_neo(make_tiny(tmp_path / "older", "gpt_neo", seed=1), tmp_path / "run", step=900)
    config = save_as_gpt_neo(tiny, tmp_path / "run")
    check_predictions(tiny, config)
    for named in ("model.ckpt-900", "model.ckpt-900.data-00000-of-00001"):
        assert opened(config, checkpoint=tmp_path / "run" / named).source.checkpoint.step == 900


def test_a_run_wins_over_its_base_and_two_bases_are_a_choice(tiny, tmp_path):
    config = save_as_gpt_neo(tiny, tmp_path)
    for name in ("model.ckpt", "best.ckpt"):
        write_bundle(tmp_path / name, [("gpt2/wte", np.zeros((1, 1), "f"))])
    assert opened(config).source.checkpoint.step == 1000
    for path in tmp_path.glob("*-1000.*"):
        path.unlink()
    with pytest.raises(InputError, match=r"best\.ckpt\.index, model\.ckpt\.index"):
        opened(tmp_path)


def test_a_flipped_bit_fails_its_checksum_unless_it_is_the_optimisers(tiny, tmp_path):
    config, data = save_as_gpt_neo(tiny, tmp_path), tmp_path / "model.ckpt-1000.data-00000-of-00001"
    content = bytearray(data.read_bytes())
    content[-100] ^= 1
    data.write_bytes(content)
    check_predictions(tiny, config)
    content[100] ^= 1
    data.write_bytes(content)
    with pytest.raises(InputError, match=r"gpt2/wte.*fails its checksum"):
        check_predictions(tiny, config)


@pytest.mark.skipif(not find_spec("tensorflow"), reason="the extra [mtf] is not installed")
def test_the_bundle_reader_agrees_with_tensorflow(tiny, tmp_path):
    save_as_gpt_neo(tiny, tmp_path)
    script = """
import json, sys, numpy as np, tensorflow as tf
many = {f"layer{n}/{'x' * 300}": np.full((n % 3, 2), n, np.float32) for n in range(1500)}  # several index blocks
tf.raw_ops.SaveV2(prefix=sys.argv[1], tensor_names=[*many], shape_and_slices=[""] * 1500, tensors=[*many.values()])
for prefix in sys.argv[1:]:
    reader = tf.train.load_checkpoint(prefix)
    shapes = reader.get_variable_to_shape_map()
    print(json.dumps({n: [shape, np.asarray(reader.get_tensor(n)).tobytes().hex()] for n, shape in shapes.items()}))
"""
    indices = [tmp_path / "many.index", tmp_path / "model.ckpt-1000.index", *SHARED.glob("checkpoints/*/*.index")]
    output = subprocess.check_output(
        [sys.executable, "-c", script, *(path.with_suffix("") for path in indices)], text=True
    )
    for index, theirs in zip(indices, records(output), strict=True):
        assert {
            name: [list(each.shape), each.read().tobytes().hex()] for name, each in headers(index).items()
        } == theirs


def test_a_repository_config_with_released_weights_stops(tmp_path):
    config = write_json(tmp_path / "mine.json", NEO_2_7B | {"n_head": 32, "attention_types": [[["global"], 32]]})
    write_bundle(tmp_path / "model.ckpt-400000", [("gpt2/wte", np.zeros((1, 1), "f"))])
    with pytest.raises(InputError, match=r"has 20 heads.*config='gpt-neo-2\.7b'"):
        opened(config)


@pytest.mark.parametrize("family", FAMILIES)
def test_flax_msgpack_under_any_name_with_a_chunked_array(tmp_path, family):
    tiny = without_weights(make_tiny(tmp_path, family))
    tree = flax_tree(tiny)
    table = tree["transformer"]["wte"]["embedding"]
    tree["transformer"]["wte"]["embedding"] = {
        "__msgpack_chunked_array__": True,
        "shape": dict(zip("01", table.shape, strict=True)),
        "chunks": {"0": table.ravel()[:1000], "1": table.ravel()[1000:]},
    }
    state = {"step": 3, "opt_state": [{"mu": flax_tree(make_tiny(tmp_path / "other", family, seed=1))}], "params": tree}
    (tmp_path / "my weights.bin").write_bytes(packed_flax(state))
    check_predictions(tiny)


@pytest.mark.parametrize(("version", "activation"), [("4.3.3", "gelu"), ("4.11.0", "gelu_new")])
def test_sharded_keras_and_the_gelu_that_it_really_used(tmp_path, version, activation):
    tiny, files = without_weights(make_tiny(tmp_path, transformers_version=version)), {}
    for index, (name, array) in enumerate(tiny.tensors.items()):
        path = name.replace(".", "/").replace("/h/", "/h_._")
        if "ln_" in name:
            path = path.replace("weight", "gamma").replace("bias", "beta")
        files[f"tfgpt2/{path}:0"] = f"tf_model-0000{index % 2 + 1}-of-00002.h5"
        with h5py.File(tmp_path / files[f"tfgpt2/{path}:0"], "a") as file:
            values = array[None] if path.endswith("bias") else array
            file.create_dataset(f"{path}:0", data=values, compression="gzip" if index % 3 else None)
    write_json(tmp_path / "tf_model.h5.index.json", {"weight_map": files})
    tiny.config["activation_function"] = activation  # for the reference alone
    check_predictions(tiny)


def test_keras_data_in_another_file_is_refused(tmp_path):
    with h5py.File(tmp_path / "tf_model.h5", "w") as file:
        file.create_dataset("wte/weight:0", (2, 2), "f", external=[("../secret", 0, 16)])
    with pytest.raises(InputError, match="lies in another file"):
        headers(tmp_path / "tf_model.h5")


@needs_orbax
@pytest.mark.parametrize("ocdbt", [False, True])
@pytest.mark.parametrize("zarr3", [False, True])
def test_an_orbax_train_state(tmp_path, ocdbt, zarr3):
    import orbax.checkpoint as orbax

    tiny = without_weights(make_tiny(tmp_path, "gptj", dtype="bfloat16"))
    state = {"opt_state": {"mu": flax_tree(make_tiny(tmp_path / "other", "gptj", seed=1))}, "params": flax_tree(tiny)}
    orbax.Checkpointer(orbax.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3)).save(
        tmp_path / "7/state", state
    )
    shutil.copytree(tmp_path / "7", tmp_path / "8.orbax-checkpoint-tmp-0")
    check_predictions(tiny)
    if not ocdbt:
        array = tmp_path / "7/state/params.lm_head.kernel"
        next(path for path in array.rglob("*") if path.is_file() and path.name[0].isdigit()).unlink()
        with pytest.raises(InputError, match=r"lm_head\.kernel lacks some of its chunks"):
            opened(tiny)
    shutil.rmtree(tmp_path / "7")
    with pytest.raises(InputError, match="never finished"):
        opened(tiny)


def test_mtj_takes_its_shard_count_from_the_disk_and_names_what_is_missing(tmp_path):
    tiny = make_tiny(tmp_path / "source", "gptj", vocab=264)
    folder = converted(tiny, tmp_path / "mtj", "mtj", "--shards", 4)
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | {"cores_per_replica": 1})
    check_predictions(tiny, folder / "config.json")
    os.truncate(folder / "step_0/shard_1/3.npz", 500)
    assert "shard_1/3.npz is cut short" in refusal("predict", "--config", folder, "a")
    (folder / "step_0/shard_1/3.npz").unlink()
    assert "shard_1/3.npz is missing" in refusal("predict", "--config", folder, "a")
    shutil.rmtree(folder / "step_0/shard_1")
    assert "shard_1/0.npz is missing" in refusal("predict", "--config", folder, "a")
    shutil.rmtree(folder / "step_0")
    assert "no weights" in refusal("predict", "--config", folder, "a")
    (folder / "step_383500_slim.tar.zstd").touch()
    assert "Unpack it" in refusal("predict", "--config", folder, "a")


@pytest.mark.parametrize("kind", ["bundle", "flax", "safetensors", "mtj"])
def test_damaged_headers_are_refused_or_stay_in_bounds(tmp_path, kind):
    tiny, folder = (
        make_tiny(tmp_path, "gptj", layers=1, heads=1, head_dim=4, vocab=2, tokenizer=False),
        PlainFolder(tmp_path),
    )
    write_bundle(tmp_path / "model", tiny.tensors.items())
    (tmp_path / "flax").write_bytes(packed_flax(flax_tree(tiny)))
    name = {"bundle": "model.index", "flax": "flax", "safetensors": "model.safetensors", "mtj": ""}[kind]
    if kind == "mtj":
        folder = PlainFolder(converted(tiny, tmp_path / "mtj", "mtj") / "step_0")
    refused = 0
    for _ in damaged_versions(folder.path / (name or "shard_0/0.npz"), 600):
        try:
            tensors = Checkpoint(folder, name, None if name else mtj_shards.FORMAT).tensors
            assert all(tensor.read().shape == tensor.shape for tensor in tensors.values())
        except InputError:
            refused += 1
    assert 60 < refused < 600


@pytest.mark.parametrize(
    ("scheme", "kind"),
    [
        *(("http", kind) for kind in ("safetensors", "bundle", "mtj", "orbax")),
        ("gs", "mtj"),
        ("s3", "bundle"),
    ],
)
def test_remote_checkpoints(tmp_path, storage, scheme, kind):
    if scheme != "http" and not find_spec({"gs": "gcsfs", "s3": "s3fs"}[scheme]):
        pytest.skip("its extra is not installed")
    tiny, folder = (
        make_tiny(tmp_path / "source", "gptj" if kind == "mtj" else "gpt_neo", vocab=2000),
        tmp_path / "bucket/run",
    )
    if kind == "bundle":
        save_as_gpt_neo(tiny, folder)
    else:
        converted(tiny, folder, kind, *["--shards", 2] * (kind == "mtj"))
    url = f"{storage.address}/bucket/run" if scheme == "http" else f"{scheme}://bucket/run"
    prompts = write_lines(tmp_path / "in.jsonl", [{"prompt": [5, 0]}])
    arguments = ("--prompts", prompts, "--temperature", 0, "--max-new-tokens", 1, "--logprobs")
    remote = launch("predict", "--config", url, *arguments, **storage.settings).stdout
    assert remote == launch_here("predict", "--config", folder, *arguments).stdout != ""
    if kind == "bundle":  # half of it is the optimiser's
        assert storage.sent < 0.6 * sum(path.stat().st_size for path in folder.iterdir())
    assert "no weights" in refusal("predict", "--config", tiny, "--checkpoint", f"{url}s", "a", **storage.settings)


def test_a_bundle_index_that_is_wrong_under_its_checksums(tiny, tmp_path, monkeypatch):
    """A flipped bit never gets past a block's checksum, so this takes that check away."""
    write_bundle(tmp_path / "model", list(tiny.tensors.items())[:3])
    require = tf_bundle.require
    monkeypatch.setattr(tf_bundle, "require", lambda holds, why: "checksum" in why or require(holds, why))
    refused = 0
    for _ in damaged_versions(tmp_path / "model.index", 1500):
        try:
            weights = [each for each in headers(tmp_path / "model.index").values() if each.dtype == "float32"]
            assert all(tensor.read().shape == tensor.shape for tensor in weights)
        except InputError:
            refused += 1
    assert 300 < refused < 1500

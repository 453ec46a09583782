"""What training loops save: Lightning, DeepSpeed, nanoGPT and hand-written ones, and finetuneanon's split files."""

import argparse
import pathlib
import pickle
from dataclasses import replace

import numpy as np
import pytest

from launcher import InputError
from launcher.config.dialects import read_config
from launcher.sampling_params import SamplingParams
from tests.ggml_files import with_linear_modules
from tests.opening import assert_same_model, converted_here, opened, without_weights
from tests.originals import write_json
from tests.tiny import make_tiny
from tests.torch_files import pickled_object, save_torch

CLUTTER = {
    "args": argparse.Namespace(output=pathlib.PurePosixPath("runs"), seeds={1, 2}),
    "optimizer": {"state": {0: {"exp_avg": np.ones(3, "f")}, (1, 2): None}},
    "random": (np.arange(5), np.float64(0.5), b"\xff"),
    "loss": np.ones(1, "f"),
}
NANOGPT_SIZES = {"n_layer": 2, "n_head": 4, "n_embd": 48, "block_size": 96}


def prefixed(prefix, tiny):
    return {prefix + name: values for name, values in tiny.tensors.items()}


def save(path, tree, legacy=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_torch(tree, path, legacy)
    return path


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Three saves of one model."""
    return [make_tiny(tmp_path_factory.mktemp("source"), seed=seed) for seed in range(3)]


@pytest.fixture
def run(tmp_path):
    """A folder with their config and tokenizer."""
    return without_weights(make_tiny(tmp_path / "run")).folder


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize(
    ("name", "key", "prefix"),
    [("a.pt", "model", "module._orig_mod."), ("a.pth.tar", "net", ""), ("best.ckpt", "state_dict", "lm.gpt.")],
)
def test_weights_under_any_key_and_prefix(run, versions, name, key, prefix, legacy):
    weights = prefixed(prefix, versions[0]) | ({"accuracy.total": np.ones(1, "f")} if prefix else {})
    path = save(run / name, {**CLUTTER, "saved": [{key: weights}]}, legacy)
    for config in (run, path, run / "config.json"):
        assert_same_model(opened(config), opened(versions[0]))


def test_what_is_ambiguous_is_refused(run, versions):
    first, second, _ = versions
    for tree, words in [
        ({"model": first.tensors, "ema": second.tensors}, r"2 sets.*\['model'\] and checkpoint\['ema'\].*torch\.save"),
        ({"state_dict": prefixed("model.", first) | prefixed("ref.", second)}, r"2 sets.*'model\.' and 'ref\.'"),
        (prefixed("model.", first) | {"soft_prompt": np.ones((2, 48), "f")}, "no place for 'soft_prompt'"),
        ({"model": pickled_object("train.Model", width=48)}, "no state dict"),
        (first.tensors | {"lm_head.weight": pickled_object("quant.Packed")}, "not a plain tensor"),
    ]:
        with pytest.raises(InputError, match=words):
            opened(save(run / "a.pt", tree))


def test_a_pickled_config_serves_where_there_is_no_other(tmp_path):
    tiny = make_tiny(tmp_path / "source", "gpt_neo")
    sizes = {key: value for key, value in tiny.config.items() if key != "model_type"}
    config = pickled_object("transformers.models.gpt_neo.configuration_gpt_neo.GPTNeoConfig", **sizes, pruned_heads={})
    tree = {"state_dict": prefixed("lm.", tiny), "hyper_parameters": {"config": config, "model_name": "gpt2"}}
    assert_same_model(opened(save(tmp_path / "run/last.ckpt", tree).parent), opened(tiny))
    del tree["hyper_parameters"]["config"]
    with pytest.raises(InputError, match=r"has no config\.json"):  # the name is only a hint
        opened(save(tmp_path / "run/last.ckpt", tree))


def test_lightnings_newest_save(run, versions):
    def save_version(name, index):
        return save(run / "lightning_logs" / name, {"state_dict": prefixed("model.", versions[index])})

    save_version("version_9/checkpoints/epoch=9-step=900.ckpt", 2)
    save_version("version_10/checkpoints/epoch=0-step=9.ckpt", 0)
    newest = save_version("version_10/checkpoints/epoch=1-step=10.ckpt", 1)
    (newest.parent / "epoch=2-step=11.ckpt").write_bytes(newest.read_bytes()[:999])
    for config in (run, run / "lightning_logs", newest.parent, newest):
        assert_same_model(opened(config), opened(versions[1]))
        assert opened(config).vocabulary.tokenizer is not None
    assert_same_model(opened(run, step=9), opened(versions[0]))
    save_version("version_10/checkpoints/last.ckpt", 2)
    assert_same_model(opened(run), opened(versions[2]))


def test_deepspeeds_latest_save(run, versions):
    for tag, tiny in zip(("global_step9", "global_step10", "best"), versions, strict=True):
        frozen = {"transformer.wte.weight": tiny.tensors["transformer.wte.weight"]}
        save(run / tag / "mp_rank_00_model_states.pt", {"module": tiny.tensors, "frozen_param_fragments": frozen})
        save(run / tag / "zero_pp_rank_0_mp_rank_00_optim_states.pt", CLUTTER)
    assert_same_model(opened(run), opened(versions[1]))
    for tag, tiny in zip(("global_step9", "global_step10", "best"), versions, strict=True):
        (run / "latest").write_text(tag)
        assert_same_model(opened(run), opened(tiny))
        assert_same_model(opened(run / tag), opened(tiny))
    assert_same_model(opened(run, step=9), opened(versions[0]))


def test_lightning_with_deepspeed(run, versions):
    save(
        run / "last.ckpt/checkpoint/mp_rank_00_model_states.pt", {"module": prefixed("_forward_module.m.", versions[0])}
    )
    (run / "last.ckpt/latest").write_text("checkpoint")
    for config in (run, run / "last.ckpt"):
        assert_same_model(opened(config), opened(versions[0]))


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["zero_pp_rank_0_mp_rank_00_model_states.pt"], r"ZeRO 3.*zero_to_fp32\.py"),
        (["mp_rank_00_model_states.pt", "mp_rank_01_model_states.pt"], "tensor parallelism"),
    ],
)
def test_partitioned_weights_are_refused(run, versions, names, words):
    for name in names:
        save(run / "global_step5" / name, {"module": versions[0].tensors})
    with pytest.raises(InputError, match=words):
        opened(run)


def test_numbered_files_are_steps_only_if_their_names_say_so(run, versions):
    for step, tiny in zip((2, 9, 10), versions, strict=True):
        save(run / f"checkpoint_{step}.pt", {"model_state_dict": tiny.tensors})
    assert_same_model(opened(run), opened(versions[2]))
    save(run / "best.pt", versions[0].tensors)
    with pytest.raises(InputError, match=r"best\.pt, checkpoint_10\.pt"):
        opened(run)


@pytest.mark.parametrize("bias", [False, True])
def test_nanogpt_and_its_character_table(tmp_path, bias):
    characters = "\n bcé灯"
    tiny = make_tiny(tmp_path / "source", vocab=len(characters), tokenizer=False, activation_function="gelu")
    state = {name: values for name, values in prefixed("_orig_mod.", tiny).items() if bias or "bias" not in name}
    tiny.tensors = {name: values * (bias or "bias" not in name) for name, values in tiny.tensors.items()}
    sizes = NANOGPT_SIZES | {"vocab_size": len(characters), "bias": bias}
    tree = {"model": with_linear_modules(state), "model_args": sizes, "config": {"dataset": "poems", "n_head": 12}}
    out = save(tmp_path / "nanoGPT/out/ckpt.pt", tree).parent
    assert opened(out).vocabulary.tokenizer is None
    table = tmp_path / "nanoGPT/data/poems/meta.pkl"
    table.parent.mkdir(parents=True)
    table.write_bytes(pickle.dumps({"stoi": {character: index for index, character in enumerate(characters)}}))
    for model in (opened(out), opened(converted_here(out, tmp_path / "converted"))):
        assert_same_model(model, opened(tiny.save()))
        assert model.vocabulary.end_tokens == ()
        processor = model.input_processor(SamplingParams())
        assert processor.encode("灯\n\n é") == [5, 0, 0, 1, 4]
        with pytest.raises(InputError, match="no token for the character 'a'"):
            processor.encode("cab")
    table.write_bytes(pickle.dumps({"stoi": {"a": 0}}))
    with pytest.raises(InputError, match=r"has 1 characters.*trained with 6"):
        opened(out).vocabulary  # noqa: B018


def test_a_config_of_ones_own_chooses_nanogpts_gelu(tmp_path, versions, caplog):
    path = save(tmp_path / "ckpt.pt", {"model": with_linear_modules(versions[0].tensors), "model_args": NANOGPT_SIZES})
    assert opened(path, tokenizer=versions[0]).spec.activation == "gelu_erf"
    assert opened(versions[0].folder / "config.json", checkpoint=path).spec.activation == "gelu_tanh"
    assert "usually has gelu_erf" in caplog.text


def test_nanogpts_padding_rows_stay_in_the_softmax_and_are_never_picked(tmp_path, monkeypatch):
    tiny = make_tiny(tmp_path / "source", vocab=50304, heads=1, head_dim=4, layers=1)
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 4, "block_size": 96, "vocab_size": 50304}
    path = save(tmp_path / "ckpt.pt", {"model": with_linear_modules(tiny.tensors), "model_args": sizes})
    asked = []
    monkeypatch.setattr("launcher.tokenizer.search._named", lambda name, *_: asked.append(name))
    found = opened(path).vocabulary
    assert (asked, found.size, found.real_size, found.end_tokens) == (["gpt2"], 50304, 50257, (50256,))


def test_build_nanogpts_newest_step(tmp_path, versions):
    config = pickled_object("train_gpt2.GPTConfig", **NANOGPT_SIZES)
    for step, tiny in zip((5000, 10000, 19072), versions, strict=True):
        save(tmp_path / f"log/model_{step:05}.pt", {"model": with_linear_modules(tiny.tensors), "config": config})
    assert_same_model(opened(tmp_path), opened(versions[2]))


def test_a_file_that_lacks_only_some_biases_is_refused(run, versions):
    tensors = with_linear_modules(versions[0].tensors)
    del tensors["transformer.h.1.mlp.c_fc.bias"]
    with pytest.raises(InputError, match="lacks 1 of"):
        opened(save(run / "pytorch_model.bin", tensors))


def fork_config(**flags):
    sizes = {"num_layers": 2, "num_heads": 4, "hidden_size": 48, "max_position_embeddings": 96}
    return {"model_type": "gpt_neo", **sizes, "attention_types": [["global"], 2], **flags}


@pytest.mark.parametrize("rotary_dim", [4, None])
def test_finetuneanons_split_gpt_j(tmp_path, rotary_dim):
    tiny = make_tiny(tmp_path / "source", "gptj", dtype="float16", rotary_dim=rotary_dim)
    buffers = {f"transformer.h.0.attn.{name}": np.ones(2, "e") for name in ("scale_attn", "sin", "cos", "masked_bias")}
    folder, index = tmp_path / "split", {}
    write_json(folder / "config.json", fork_config(jax=True, rotary=True, rotary_dim=rotary_dim))
    for number, (name, values) in enumerate((tiny.tensors | buffers).items()):
        own_name = name.replace(".attn.", ".attn.attention.").replace("fc_in", "c_fc").replace("fc_out", "c_proj")
        if number % 2:
            save(folder / f"b{number}.pt", values.astype("f"), legacy=number % 4 == 1)
            index[own_name] = f"../j6b_ckpt/b{number}.pt"
        else:
            (folder / f"b{number}.bin").write_bytes(values.tobytes())
            index[own_name] = (f"C:\\j6b_ckpt\\b{number}.bin", values.shape)
    save(folder / "m.pt", index)
    assert_same_model(opened(folder), opened(tiny))
    (folder / "b3.pt").unlink()
    with pytest.raises(InputError, match=r"b3\.pt is missing"):
        opened(folder)


def test_the_forks_flags_are_independent(tmp_path):
    def spec_of(**flags):
        write_json(tmp_path / "config.json", fork_config(rotary_dim=4, **flags))
        return read_config(tmp_path / "config.json").spec

    plain, both = spec_of(jax=False, rotary=False), spec_of(jax=True, rotary=True)
    assert (plain.family, plain.rotary_dims, plain.scaled_attention) == ("gpt-neo", 0, False)
    assert spec_of(rotary=True) == replace(plain, rotary_dims=4)
    assert spec_of(jax=True) == replace(both, rotary_dims=0)

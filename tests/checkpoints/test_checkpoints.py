"""Finding and reading weights and tokenizers."""

import json
import os
import shutil

import numpy as np
import pytest

import launcher
from launcher import InputError
from launcher.util.copying import copy_values
from tests.opening import check_predictions, headers, opened, shard
from tests.originals import damaged_versions
from tests.tiny import DTYPES, END, MERGES, TOKENS, byte_tokenizer, make_tiny, vocabulary
from tests.torch_files import save_torch

YAML = f"family: gpt2\nlayers: 2\nheads: 4\nwidth: 48\nvocab_size: {TOKENS}\ncontext: 96\n"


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
    with pytest.raises(InputError, match=r"mkdir.*is code"):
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
    assert refused > 500


def test_a_stored_head_that_differs_is_used(tmp_path):
    tiny = make_tiny(tmp_path)
    tiny.tensors["lm_head.weight"] = tiny.tensors["transformer.wte.weight"].copy()
    tiny.tensors["lm_head.weight"][-1] *= 3
    check_predictions(tiny.save())


def test_bare_names_and_added_tokens(tmp_path):
    tiny = make_tiny(tmp_path, vocab=TOKENS + 3, vocab_size=TOKENS)
    tiny.tensors = {name.removeprefix("transformer."): tensor for name, tensor in tiny.tensors.items()}
    assert opened(tiny.save()).vocabulary.size == TOKENS + 3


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


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_layer": 1}, r"no place for 'transformer\.h\.1\."),
        ({"n_layer": 3}, "lacks 16 of"),
        ({"n_embd": 64}, r"where the config needs \[64"),
        ({"n_positions": 128}, r"wpe\.weight"),
        ({"model_type": "gptj", "rotary_dim": 4}, "a gpt-j of 2 layers has no place"),
    ],
)
def test_a_config_of_another_model(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        opened(make_tiny(tmp_path, **settings))


def test_quantised_weights_are_refused(tmp_path):
    tiny = make_tiny(tmp_path)
    tiny.tensors["transformer.h.0.mlp.c_fc.weight"] = np.ones((48, 192), np.int8)
    with pytest.raises(InputError, match="unquantised"):
        opened(tiny.save())


def test_configs_that_disagree_on_the_maths_stop_the_run(tmp_path):
    tiny = make_tiny(tmp_path / "weights")
    (tmp_path / "mine.yaml").write_text(YAML.replace("heads: 4", "heads: 6"))
    with pytest.raises(InputError, match="heads 6 against 4"):
        opened(tmp_path / "mine.yaml", checkpoint=tiny)


def test_steps_sort_as_numbers_and_an_unfinished_one_is_skipped(tmp_path, caplog):
    for step in (900, 1000, 1100):
        make_tiny(tmp_path / f"checkpoint-{step}", tokenizer=False)
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    os.truncate(tmp_path / "checkpoint-1100/model.safetensors", 9000)
    newest = opened(tmp_path)
    assert "checkpoint-1000" in str(newest.source.checkpoint)
    assert "checkpoint-1100" in caplog.text
    assert newest.vocabulary.tokenizer is not None
    assert "checkpoint-900" in str(opened(tmp_path, step=900).source.checkpoint)
    with pytest.raises(InputError, match="900, 1000, 1100"):
        opened(tmp_path, step=5)


def test_a_relative_checkpoint_is_found_from_its_config(tmp_path, monkeypatch):
    tiny = make_tiny(tmp_path / "a b/weights")
    (tmp_path / "a b/mine.yaml").write_text(YAML + "checkpoint: weights\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    check_predictions(tiny, "~/a b/mine.yaml")


def test_weights_beside_a_config_stand_in_only_for_a_moved_folder(tmp_path, caplog):
    config = make_tiny(tmp_path / "run7").folder / "mine.yaml"
    config.write_text(YAML + "checkpoint: /old/disk/run7\n")
    opened(config)
    assert "using the weights beside the config" in caplog.text
    config.write_text(YAML + "checkpoint: /old/disk/run8\n")
    with pytest.raises(InputError, match=r"run8.*run7"):
        opened(config)


def test_a_local_model_wins_over_a_bundled_name(tmp_path, monkeypatch):
    make_tiny(tmp_path / "gpt2")
    monkeypatch.chdir(tmp_path)
    assert opened("gpt2").early_spec.layers == 2


def test_a_tokenizer_from_vocabulary_merges_and_added_tokens(tmp_path):
    tiny = make_tiny(tmp_path, vocab=TOKENS + 1, tokenizer=False, eos_token_id=50256)
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary()))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in MERGES), "utf-8")
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<sep>": TOKENS}))
    found, text = opened(tiny).vocabulary, "in the 灯<|endoftext|>"
    assert found.tokenizer.encode(text + "<sep>").ids == [*byte_tokenizer().encode(text).ids, TOKENS]
    assert found.end_tokens == (END,)  # the config's 50256 is only the library's default


def test_a_tokenizers_training_settings_do_not_cut_or_pad_prompts(tmp_path):
    tiny, tokenizer = make_tiny(tmp_path), byte_tokenizer()
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=50)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert len(opened(tiny).vocabulary.tokenizer.encode("0123456789").ids) == 10


def test_a_tokenizer_is_never_guessed(tmp_path, tiny):
    bare = make_tiny(tmp_path / "bare", vocab=50257, tokenizer=False)
    assert opened(bare).vocabulary.tokenizer is None
    shutil.copy(tiny.folder / "tokenizer.json", tmp_path / "elsewhere.json")
    assert opened(bare, tokenizer=tmp_path / "elsewhere.json").vocabulary.real_size == TOKENS


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_copying_between_layouts_keeps_every_value(dtype):
    random = np.random.default_rng(0)
    for rows, columns in [(1, 1), (513, 257), *random.integers(1, 1200, (5, 2))]:
        values = random.normal(size=(columns + 3, 2 * rows)).astype(dtype)
        for source in (values.T[:rows, 3:], values.T[::2, 3:], values):
            target = np.zeros((len(source), source.shape[1] + 5), dtype)
            copy_values(source, target[:, 5:])
            np.testing.assert_array_equal(target, np.pad(source, ((0, 0), (5, 0))))

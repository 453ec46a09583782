"""Finding the weights that the options and the config mean."""

import os

import pytest

from launcher import InputError
from launcher.errors import as_flag
from tests.opening import GPT2_YAML, check_predictions, opened
from tests.originals import NEO_2_7B, write_json
from tests.tiny import byte_tokenizer, make_tiny, vocabulary


def test_steps_sort_as_numbers_and_an_unfinished_one_is_skipped(tmp_path, caplog):
    for step in (900, 1000, 1100):
        make_tiny(tmp_path / f"checkpoint-{step}", tokenizer=False)
    byte_tokenizer().save(str(tmp_path / "tokenizer.json"))
    os.truncate(tmp_path / "checkpoint-1100/model.safetensors", 9000)
    newest = opened(tmp_path)
    assert "checkpoint-1000" in str(newest.source.checkpoint)
    assert "checkpoint-1100" in caplog.text
    assert newest.vocabulary.tokenizer.get_vocab() == vocabulary()
    assert "checkpoint-900" in str(opened(tmp_path, step=900).source.checkpoint)
    with pytest.raises(InputError, match="900, 1000, 1100"):
        opened(tmp_path, step=5)


def test_a_relative_checkpoint_is_found_from_its_config(tmp_path, monkeypatch):
    tiny = make_tiny(tmp_path / "a b/weights")
    (tmp_path / "a b/mine.yaml").write_text(GPT2_YAML + "checkpoint: weights\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    check_predictions(tiny, "~/a b/mine.yaml")


def test_weights_beside_a_config_stand_in_only_for_a_moved_folder(tmp_path, caplog):
    config = make_tiny(tmp_path / "run7").folder / "mine.yaml"
    config.write_text(GPT2_YAML + "checkpoint: /old/disk/run7\n")
    assert str(opened(config).source.checkpoint) == str(tmp_path / "run7/model.safetensors")
    assert "using the weights beside the config" in caplog.text
    config.write_text(GPT2_YAML + "checkpoint: /old/disk/run8\n")
    with pytest.raises(InputError, match=r"run8.*run7"):
        opened(config)


def test_a_local_model_wins_over_a_bundled_name(tmp_path, monkeypatch):
    make_tiny(tmp_path / "gpt2")
    monkeypatch.chdir(tmp_path)
    assert opened("gpt2").early_spec.layers == 2


@pytest.mark.parametrize(
    ("options", "in_python", "as_typed"),
    [
        ({"step": 5}, "step=5 is not in", "--step 5 is not in"),
        ({"revision": "v2"}, "revision is for models on the hub", "--revision is for models on the hub"),
        ({"checkpoint": "absent.bin"}, "checkpoint is 'absent.bin'", "--checkpoint is 'absent.bin'"),
        ({"tokenizer": "absent.json"}, "tokenizer is 'absent.json'", "--tokenizer is 'absent.json'"),
    ],
)
def test_a_refusal_names_its_option_as_each_interface_spells_it(tiny, options, in_python, as_typed):
    with pytest.raises(InputError, match=f"^{in_python}") as refused:
        opened(tiny, **options)
    assert refused.value.message(as_flag).startswith(as_typed)
    assert [refused.value.option] == list(options)


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        (NEO_2_7B, "config='gpt-neo-2.7b'."),
        ({"model_type": "gptj", "n_layer": 28, "n_embd": 4096, "n_head": 16, "rotary_dim": 64}, "config='gpt-j-6b'."),
        ({"n_vocab": 50257, "n_ctx": 1024, "n_embd": 768, "n_head": 12, "n_layer": 12}, "config='gpt2'."),
        ({"n_vocab": 32000, "n_ctx": 1024, "n_embd": 768, "n_head": 12, "n_layer": 12}, "with checkpoint."),
    ],
)
def test_a_config_whose_weights_are_gone_names_the_published_model_of_its_sizes(tmp_path, values, advice):
    with pytest.raises(InputError) as caught:
        opened(write_json(tmp_path / "a.json", values))
    assert str(caught.value).endswith(advice)

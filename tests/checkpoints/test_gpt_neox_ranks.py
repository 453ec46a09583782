"""gpt-neox's own checkpoints: their ranks, steps, configs and tokenizers."""

import json
import shutil

import numpy as np
import pytest

import launcher
from launcher import InputError
from tests.command import refusal
from tests.gpt_neox_files import native_settings, save_native
from tests.opening import check_predictions, opened, planning
from tests.tiny import END, MERGES, make_tiny, vocabulary


def neox(tmp_path, **settings):
    return make_tiny(tmp_path / "source", "gpt_neox", vocab=264, **settings)


def assert_same_model(config, tiny, **options):
    ours, theirs = opened(config, **options), opened(tiny)
    assert ours.spec == theirs.spec
    for name, tensor in theirs.tensors.items():
        np.testing.assert_allclose(ours.tensors[name].read(), tensor.read(), atol=1e-6, rtol=0, err_msg=name)


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("pipeline", [True, False])
@pytest.mark.parametrize("parallel", [True, False])
def test_any_cut_gives_the_same_model(tmp_path, ranks, pipeline, parallel):
    tiny = neox(tmp_path, use_parallel_residual=parallel, tie_word_embeddings=ranks == 4)
    # The config's own parallel sizes are wrong, as after an edit.
    sizes = {"pipe_parallel_size": 1, "model_parallel_size": 8}
    save_native(
        tiny, tmp_path / "run", ranks=ranks, pipeline=pipeline, row_head=parallel, new_names=not pipeline, **sizes
    )
    assert_same_model(tmp_path / "run", tiny)


def test_more_than_a_hundred_layers_keep_their_order(tmp_path):
    tiny = neox(tmp_path, layers=101, heads=1, head_dim=4)
    assert_same_model(save_native(tiny, tmp_path / "run", ranks=1), tiny)


def test_tied_norms_leave_the_second_unused_and_fused_gelu_is_tanh(tmp_path):
    tiny = neox(tmp_path, hidden_act="gelu_new")
    save_native(tiny, tmp_path / "run", gpt_j_tied=True, bias_gelu_fusion=True)
    for name in [name for name in tiny.tensors if "input_layernorm" in name]:
        tiny.tensors[name.replace("input", "post_attention")] = tiny.tensors[name]
    check_predictions(tiny, tmp_path / "run")


def test_the_defaults_are_learnt_positions_and_a_tied_head(tmp_path):
    tiny = neox(tmp_path, use_parallel_residual=False, tie_word_embeddings=True, attention_bias=False, rotary_pct=0)
    tiny.tensors["transformer.wpe.weight"] = np.random.default_rng(0).normal(0, 0.3, (96, 48)).astype("f")
    save_native(tiny, tmp_path / "run", pos_emb=None, no_weight_tying=None, use_bias_in_attn_linear=False)
    check_predictions(tiny, tmp_path / "run")


def test_latest_names_the_step(tmp_path):
    run = tmp_path / "run"
    save_native(neox(tmp_path, seed=1), run, step=30)
    tiny = neox(tmp_path)
    step = save_native(tiny, run, step=20)
    for named in (run, step, step / "configs", step / "configs/model.yml"):
        assert_same_model(named, tiny)
    for file in (run / "latest", step / "mp_rank_01_model_states.pt", step / "layer_02-model_00-model_states.pt"):
        assert_same_model(step / "configs", tiny, checkpoint=file)
    assert opened(run, step=30).source.checkpoint.step == 30
    (run / "latest").unlink()
    assert opened(run).source.checkpoint.step == 30
    (run / "global_step30/layer_05-model_01-model_states.pt").unlink()
    assert opened(run).source.checkpoint.step == 20


@pytest.mark.parametrize(
    ("pipeline", "lost", "message"),
    [
        (True, "*model_03-*", "layer_00-model_03-model_states.pt is missing"),
        (True, "layer_03-*", "layer_03-model_00-model_states.pt is missing"),
        (True, "layer_0[56]-*", "lacks its last layers"),
        (True, "layer_06-*", "lacks 1 of .* head.weight"),
        (False, "mp_rank_0[23]*", "mp_rank_02_model_states.pt is missing"),
        (False, "mp_rank_00*", "mp_rank_00_model_states.pt is missing"),
    ],
)
def test_a_lost_file_is_named(tmp_path, pipeline, lost, message):
    step = save_native(neox(tmp_path), tmp_path / "run", ranks=4, pipeline=pipeline)
    for path in step.glob(lost):
        path.unlink()
    with pytest.raises(InputError, match=message):
        opened(tmp_path / "run")


def test_damaged_and_mixed_files_are_named(tmp_path):
    tiny, name = neox(tmp_path), "layer_02-model_01-model_states.pt"
    step = save_native(tiny, tmp_path / "run")
    shutil.copy(save_native(tiny, tmp_path / "other", ranks=4) / name, step)
    with pytest.raises(InputError, match=f"{name} does not match the other ranks"):
        opened(step)
    (step / name).write_bytes((step / name).read_bytes()[:900])
    with pytest.raises(InputError, match=f"{name} is cut short"):
        opened(step)
    (step / name).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match=f"{name} is not a PyTorch file"):
        opened(step)


def test_a_wrong_config_is_refused_by_the_copies_or_the_saved_arguments(tmp_path):
    tiny = neox(tmp_path)
    step = save_native(tiny, tmp_path / "run")
    (mine := tmp_path / "run/mine.yml").write_text(json.dumps(native_settings(tiny.config) | {"gpt_j_residual": False}))
    with pytest.raises(InputError, match="parallel_block False against True"):
        opened(mine)
    shutil.rmtree(step / "configs")
    mine.write_text(json.dumps(native_settings(tiny.config) | {"num_attention_heads": 2}))
    with pytest.raises(InputError, match=r"says 2 heads.* trained with 4"):
        opened(mine)


def test_several_files_are_merged_and_their_paths_start_from_the_clone(tmp_path):
    tiny, configs = neox(tmp_path), tmp_path / "clone/configs"
    step = save_native(tiny, tmp_path / "clone/checkpoints")
    shutil.rmtree(step / "configs")
    (step.parent / "tokenizer.json").unlink()
    configs.mkdir()
    (data := tmp_path / "clone/data").mkdir()
    (data / "words.json").write_text(json.dumps(vocabulary()))
    (data / "pairs.txt").write_text("\n".join(map(" ".join, MERGES)), "utf-8")
    settings = {key.replace("_", "-"): value for key, value in native_settings(tiny.config).items()}
    (configs / "extra.yml").write_text(json.dumps({"rotary_pct": settings.pop("rotary-pct"), "log-interval": 1}))
    (configs / "model.yml").write_text(json.dumps(settings | {"log_interval": 2}))
    setup = {
        "load": "checkpoints",
        "save": "checkpoints",
        "vocab-file": "data/words.json",
        "merge-file": "data/pairs.txt",
    }
    (configs / "setup.yml").write_text(json.dumps(setup))
    listed = ",".join(str(configs / f"{name}.yml") for name in ("setup", "model", "extra"))
    for named in (listed, configs):
        assert_same_model(named, tiny)
        assert opened(named).vocabulary.tokenizer.get_vocab() == vocabulary()
        assert opened(named).vocabulary.end_tokens == (END,)
    for output in (configs / "extra.yml", data / "pairs.txt"):
        assert "would replace the input" in refusal(
            "predict", "--config", listed, "a", "--output", output, "--overwrite"
        )
    with pytest.raises(InputError, match=r"num_layers is missing.*several files"):
        opened(configs / "setup.yml")
    shutil.copytree(configs, step / "configs")
    assert_same_model(step.parent, tiny)
    (configs / "wider.yml").write_text('{"rotary-pct": 1}')
    with pytest.raises(InputError, match=r"describe different models: rotary_pct is 0\.5 in extra\.yml"):
        opened(configs)


def test_the_layout_of_the_20b_release_and_a_tokenizer_of_another_name(tmp_path):
    tiny, run = neox(tmp_path), tmp_path / "slim_weights"
    paths = {"load": "./20B_checkpoints", "vocab-file": "./20B_checkpoints/20B_tokenizer.json"}
    step = save_native(tiny, run, tokenizer_type="HFTokenizer", **paths)
    (step / "configs").rename(run / "configs")
    (run / "tokenizer.json").rename(run / "20B_tokenizer.json")
    for named in (run, run / "configs/model.yml"):
        assert_same_model(named, tiny)
        assert opened(named).vocabulary.end_tokens == (END,)


def test_a_fine_tunes_base_never_stands_in_for_it(tmp_path):
    tiny = neox(tmp_path)
    save_native(tiny, tmp_path / "base")
    (config := tmp_path / "tune.yml").write_text(
        json.dumps(native_settings(tiny.config) | {"load": "base", "save": "tuned"})
    )
    with pytest.raises(InputError, match="'tuned', which holds no weights"):
        launcher.load(config)
    assert planning(config, "cpu").preflight.early_spec.vocab_size == 50304
    save_native(tiny, tmp_path / "tuned")
    with pytest.raises(InputError, match=r"loads .*base and saves to .*tuned"):
        launcher.load(config)

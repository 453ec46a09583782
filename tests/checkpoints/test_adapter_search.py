"""Which adapter a run takes, and on which base."""

import json
import shutil

import pytest

from launcher import InputError
from tests.adapters import check_tensors, preflight_of, random_lora, save_adapter, saved_as
from tests.command import launch, refusal
from tests.originals import write_json
from tests.tiny import byte_tokenizer, make_tiny


@pytest.fixture
def base(tmp_path):
    return make_tiny(tmp_path / "base")


@pytest.fixture
def merged(base, tmp_path):
    return saved_as(base, random_lora(base)[1], tmp_path / "merged")


def lora_in(folder, base, named, seed=1):
    return save_adapter(folder, random_lora(base, seed=seed)[0], base_model_name_or_path=named)


def test_a_lone_adapter_runs_on_the_base_that_it_names(base, merged, tmp_path):
    for named in ("../base", str(base.folder)):
        adapter = lora_in(tmp_path / "adapter", base, named)
        for config in (adapter, adapter / "adapter_config.json", adapter / "adapter_model.safetensors"):
            check_tensors(preflight_of(config), merged)


@pytest.mark.parametrize("named", [None, "", ".", "/home/trainer/model", "base", "https://127.0.0.1:1/model"])
def test_a_base_that_is_not_here_must_be_named(base, merged, tmp_path, named):
    adapter = lora_in(tmp_path / "adapter", base, named)
    with pytest.raises(InputError, match="config='BASE' adapter="):
        assert preflight_of(adapter).source
    check_tensors(preflight_of(base, adapter=adapter), merged)
    check_tensors(preflight_of(base.folder / "config.json", checkpoint=base, adapter=adapter), merged)


def test_options_that_would_leave_an_adapter_out_are_refused(base, tmp_path):
    adapter = lora_in(tmp_path / "adapter", base, "../base")
    for config, options, words in [
        (adapter, {"checkpoint": base}, "only an adapter"),
        (base, {"checkpoint": adapter}, "only an adapter"),
        (adapter, {"adapter": lora_in(tmp_path / "second", base, None)}, "only an adapter"),
        (adapter, {"adapter": "none"}, "no weights"),
        (adapter, {"revision": "main"}, "on the hub"),
        (adapter, {"step": 3}, "steps are: none"),
        (base, {"adapter": base}, "no adapter_config"),
        (base, {"adapter": base.folder / "config.json"}, "is a file"),
        (base, {"adapter": tmp_path / "absent"}, "does not exist"),
    ]:
        with pytest.raises(InputError, match=words):
            assert preflight_of(config, **options).tensors


def test_an_adapter_beside_full_weights(base, merged, tmp_path):
    lora_in(merged.folder, base, "../base")
    plain = shutil.copytree(merged.folder, tmp_path / "plain", ignore=shutil.ignore_patterns("adapter*"))
    assert preflight_of(merged).source.checkpoint.folder.path.samefile(base.folder)
    check_tensors(preflight_of(merged), plain)
    lora_in(base.folder, base, ".")
    check_tensors(preflight_of(base), plain)
    for named in (None, "/home/trainer/model", "owner/never-downloaded"):
        lora_in(base.folder, base, named)
        lora_in(merged.folder, base, named)
        with pytest.raises(InputError, match=r"(?s)adapter='none'.*merged.*adapter='/.*its base"):
            assert preflight_of(base).source
    check_tensors(preflight_of(base, adapter=base), plain)
    check_tensors(preflight_of(merged, adapter="none"), plain)


def test_the_newest_step_of_a_run(base, merged, tmp_path):
    run = tmp_path / "run"
    lora_in(run / "checkpoint-900", base, "../../base", seed=2)
    lora_in(run / "checkpoint-1000", base, "../../base")
    (run / "checkpoint-1100").mkdir()
    check_tensors(preflight_of(run), merged)
    check_tensors(preflight_of(base, adapter=run), merged)
    assert str(preflight_of(run, step=900).adapter) == str(run / "checkpoint-900")
    lora_in(run, base, "../base")
    assert str(preflight_of(run).adapter) == str(run)


def test_an_adapters_own_tokenizer_and_settings_win(base, tmp_path):
    adapter = lora_in(tmp_path / "adapter", base, "../base")
    write_json(base.folder / "generation_config.json", {"eos_token_id": 5})
    assert preflight_of(adapter).vocabulary.end_tokens == (5,)
    assert preflight_of(adapter).saved_tokenizer.folder.path.samefile(base.folder)
    write_json(adapter / "generation_config.json", {"eos_token_id": 6})
    byte_tokenizer().save(str(adapter / "tokenizer.json"))
    for preflight in (preflight_of(adapter), preflight_of(base, adapter=adapter)):
        assert preflight.vocabulary.end_tokens == (6,)
        assert preflight.saved_tokenizer.folder.path == adapter


def test_the_commands_name_the_adapter_and_spare_its_files(base, tmp_path):
    adapter = lora_in(tmp_path / "adapter", base, "../base")
    model = ("--config", base, "--adapter", adapter)
    (check,) = json.loads(launch("doctor", "checkpoint", "--json", *model).stdout)["checks"]
    assert f"with the adapter in {adapter}" in check["summary"]
    assert "adapter " in launch("plan", "--config", adapter, "--devices", "tpu-v3-8").stdout
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        assert "replace the input" in refusal("predict", *model, "a", "--output", adapter / name, "--overwrite")

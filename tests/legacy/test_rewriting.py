"""The configs that `launch plan --output` writes for the original tools."""

import json

import pytest

from launcher.legacy.json_edit import with_values
from tests.command import refusal
from tests.originals import save_as_gpt_neo
from tests.plans import plan_command
from tests.tiny import make_tiny


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('{"a": 1e-8,\r\n\t"k" :"x", "n": {"k": [1]}}\r\n', '{"a": 1e-8,\r\n\t"k" :"y", "n": {"k": [1]}}\r\n'),
        ('{\n  "a": "}",\n  "b": {}\n}', '{\n  "a": "}",\n  "b": {},\n  "k": "y"\n}'),
        ('{"k": {"z": 1}, "k": null}', '{"k": "y", "k": "y"}'),
    ],
)
def test_a_rewrite_changes_nothing_else(before, after):
    assert with_values(before, {"k": "y"}) == after


def test_a_config_for_256_chips_is_rewritten_for_the_devices_and_weights_at_hand(tiny, tmp_path):
    config, output = save_as_gpt_neo(tiny, tmp_path / "it's here"), tmp_path / "new.json"
    before, arguments = config.read_text(), ("--config", config, "--devices", "t4:3", "--mesh", "model:2")
    result = plan_command(*arguments, "--output", output)
    old, new = json.loads(before), json.loads(output.read_text())
    assert (config.read_text(), list(new)) == (before, list(old))
    assert {key: value for key, value in new.items() if value != old[key]} == {
        "mesh_shape": "x:1,y:2",
        "layout": "batch:x,heads:y,intermediate_expanded:y,vocab:y",
        "model_path": str(config.parent),
    }
    assert '-    "mesh_shape": "x:64,y:4",' in result.stdout
    assert "its mesh has 256 devices, not 3" in result.stdout
    assert all(warning in result.stderr for warning in ("dataset_configs/mine.json", "random weights"))
    assert "exists. Add --overwrite" in refusal("plan", *arguments, "--output", output)
    assert "would replace the input" in refusal("plan", *arguments, "--output", config, "--overwrite")


def test_a_rewritten_config_has_the_tensors_own_vocabulary_and_type(tmp_path):
    tiny, output = make_tiny(tmp_path / "source", "gpt_neo", dtype="bfloat16"), tmp_path / "new.json"
    arguments = ("--config", save_as_gpt_neo(tiny, tmp_path / "run", n_vocab=300), "--output", output)
    assert "bfloat16 weights on a CPU" in plan_command(*arguments, "--devices", "cpu", status=3).stderr
    assert not output.exists()
    assert "n_vocab must be 262" in plan_command(*arguments, "--devices", "t4:1").stdout
    assert json.loads(output.read_text()).items() >= {"n_vocab": 262, "precision": "bfloat16"}.items()

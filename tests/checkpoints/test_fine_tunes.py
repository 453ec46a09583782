"""Adapters are refused, and no fine-tune runs with wrong numbers."""

import json

import pytest

import launcher
from launcher import InputError
from tests.command import launch, refusal
from tests.model_settings import FINE_TUNES, needs_shared, with_files
from tests.originals import write_json


def test_an_adapter_stops_every_command_unless_it_is_set_aside(tmp_path, tiny):
    base = with_files(tmp_path / "base", adapter_config={"peft_type": "LORA"})
    output = ("--to", "safetensors", "--output", tmp_path / "out")
    for command in (("predict", "a"), ("convert", *output), ("serve", "--port", 0)):
        assert "adapter_config.json" in refusal(*command, "--config", base)
    assert "adapter_config.json" in launch("doctor", "checkpoint", "--config", base, status=1).stdout
    launch("convert", "--config", base, "--adapter", "none", *output)
    write_json(tmp_path / "alone/adapter_config.json", {})
    for config, options in [
        (tmp_path / "alone", {}),
        (tmp_path / "alone", {"checkpoint": tiny}),
        (tiny, {"checkpoint": tmp_path / "alone"}),
        (base.folder / "config.json", {"checkpoint": base.folder / "model.safetensors"}),
    ]:
        with pytest.raises(InputError, match="PEFT adapter"):
            launcher.load(config, **options)


@needs_shared
def test_no_fine_tune_runs_with_wrong_numbers():
    """Each is either right or refused."""
    right = []
    for path in sorted(FINE_TUNES.glob("*/expected.json")):
        expected = json.loads(path.read_text("utf-8"))
        try:
            model = launcher.load(path.parent / expected["config"])
        except InputError:
            continue
        case = expected["cases"][0]
        (scored,) = model.generate([case["prompt_tokens"]], max_new_tokens=0, logprobs=True)
        assert scored.prompt_logprobs == pytest.approx(case["prompt_logprobs"], abs=expected["tolerance"]), path
        right.append(path)
    assert len(right) >= 4

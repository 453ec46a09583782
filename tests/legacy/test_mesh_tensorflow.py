"""Our rules for gpt-neo's layouts, against Mesh TensorFlow's own verdicts."""

import json
import random

import pytest

from launcher.config.dialects import read_config
from launcher.devices.catalogue import named_hardware
from launcher.legacy.mesh_tensorflow import derive_layout, dimensions, objection
from launcher.legacy.verify import judge_layouts
from tests.command import SHARED
from tests.originals import NEO_2_7B, save_as_gpt_neo, write_json
from tests.plans import needs_mtf, plan_command

RECORDED = SHARED / "data/mtf_layouts.jsonl"


@pytest.mark.skipif(not RECORDED.exists(), reason="../shared is not here")
def test_our_rules_agree_with_the_recorded_runs(tmp_path):
    runs = [json.loads(line) for line in RECORDED.read_text().splitlines()]
    assert len(runs) == 63
    for run in runs:
        spec = read_config(write_json(tmp_path / "config.json", run["model"])).spec
        found = objection(spec, run["predict_batch_size"], run["mesh_shape"], run["layout"], run["gpu_ids"])
        assert (found is None) == run["ok"], (run, found)


@needs_mtf
def test_mesh_tensorflow_accepts_every_derived_layout_and_agrees_with_our_rules(tmp_path):
    chance, cases, expected = random.Random(0), [], []
    for _ in range(60):
        heads, batch = chance.choice([1, 2, 3, 4, 5, 6, 20]), chance.choice([1, 1, 2, 3, 8])
        sizes = {"n_head": heads, "n_embd": heads * chance.choice([2, 3, 8]), "n_vocab": chance.choice([64, 257, 300])}
        spec = read_config(write_json(tmp_path / "config.json", NEO_2_7B | sizes | {"n_ctx": 24})).spec
        devices = named_hardware(chance.choice([f"t4:{chance.randint(1, 16)}", "tpu-v3-8"]))
        derived = derive_layout(spec, batch, devices, chance.randint(1, len(devices)))
        case = {"sizes": dimensions(spec, batch), "devices": len(derived.gpu_ids or devices)}
        guess = ",".join(f"{name}:{chance.choice('xy')}" for name in chance.sample(list(case["sizes"]), 2))
        cases.append(case | {"mesh_shape": derived.mesh_shape, "layout": derived.layout})
        expected.append(True)
        if "sequence" not in guess:
            cases.append(case | {"mesh_shape": "x:2,y:1", "layout": guess, "devices": 2})
            expected.append(objection(spec, batch, "x:2,y:1", guess, ["/gpu:0"] * 2) is None)
    verdicts = judge_layouts(cases)
    assert [
        (case, verdict) for case, verdict, ok in zip(cases, verdicts, expected, strict=True) if (verdict is None) != ok
    ] == []
    assert not all(expected)


@needs_mtf
def test_verify(tiny, tmp_path):
    arguments = ("--config", save_as_gpt_neo(tiny, tmp_path), "--devices", "cpu:4", "--mesh", "data:2,model:2")
    assert "lowered and ran a layer on x:2,y:2" in plan_command(*arguments, "--batch", 2, "--verify").stderr

"""What gpt-neo and mesh-transformer-jax need on the planned devices, and what would stop them."""

import json
import re

import pytest

from launcher import InputError
from launcher.config.dialects import bundled_configs, read_config
from launcher.legacy.mesh_tensorflow import objection
from launcher.legacy.obstacles import find_obstacles
from launcher.legacy.original_plan import OriginalPlan
from tests.command import SHARED, launch
from tests.opening import check_predictions, converted, planning
from tests.originals import GPT_J_6B, NEO_2_7B, write_json
from tests.plans import plan_command
from tests.tiny import make_tiny


@pytest.mark.parametrize("path", sorted(SHARED.glob("configs/*/*.json")), ids=lambda path: path.stem)
def test_every_public_config_plans_on_any_count(path):
    for devices in [f"a100:{count}" for count in (*range(1, 17), 256)] + ["tpu-v3-8", "tpu-v3-256"]:
        plan = planning(path, devices)
        facts = plan.facts() | OriginalPlan(plan).facts()
        assert facts["fits"] is True, devices
        if "layout" in facts:
            names = facts.get("gpu_ids", ["device:TPU:0"] * len(plan.devices))
            assert objection(plan.preflight.early_spec, plan.batch, facts["mesh_shape"], facts["layout"], names) is None
        else:
            assert len(plan.devices) % facts["cores_per_replica"] == 16 % facts["cores_per_replica"] == 0


def test_another_shard_count_needs_a_conversion(tmp_path):
    config = write_json(tmp_path / "config.json", GPT_J_6B)
    (obstacle,) = find_obstacles(OriginalPlan(planning(config, "tpu-v3-32")))
    assert "reads only from a bucket" in obstacle.text
    assert obstacle.is_certain is False
    result = plan_command("--config", config, "--devices", "a100:2", "--output", tmp_path / "new.json")
    assert json.loads((tmp_path / "new.json").read_text()) == GPT_J_6B | {"cores_per_replica": 2, "tpu_size": 2}
    assert "these devices need 2. Give your copy with --checkpoint" in result.stderr


def test_the_advice_to_convert_runs_as_printed_and_its_config_then_passes(tmp_path):
    source = make_tiny(tmp_path / "source", "gptj", heads=16, head_dim=4, vocab=272)
    run = converted(source, tmp_path / "my run", "mtj", "--shards", 16)
    (tmp_path / "mtj-8-shards").mkdir()
    options, settings = ("--devices", "tpu-v3-32", "--for-command", "python mine.py"), {"cwd": tmp_path, "PATH": "/bin"}
    message = plan_command("--config", run / "config.json", *options, status=2, **settings).stderr
    assert "cut into 16 shards, but these devices need 8" in message
    config, command = re.search(r"use the config (.*)\n(.*)", message).groups()
    launch(start=["sh", "-c", command], **settings)
    assert "reads only from a bucket" in plan_command("--config", config, *options, **settings).stderr
    doomed = plan_command(
        "--config", config, *options, "--for-command", "python device_sample.py", status=2, **settings
    )
    assert "would not work.\ndevice_sample.py reads only from a bucket" in doomed.stderr
    check_predictions(source, tmp_path / config)


def test_gpt_j_fits_the_original_only_where_its_optimiser_does(tmp_path):
    config = write_json(tmp_path / "config.json", GPT_J_6B)
    fits = {
        name: OriginalPlan(planning(config, name)).facts()
        for name in ("t4:1", "rtx3090:1", "h100:1", "tpu-v2-8", "tpu-v3-8")
    }
    assert [facts["original_fits"] for facts in fits.values()] == [False, False, True, False, True]
    assert fits["t4:1"]["original_bytes_per_device"] == pytest.approx(12 * 6.05e9, rel=0.01)
    arguments = ("--devices", "t4:1", "--precision", "bfloat16", "--output", tmp_path / "new.json")
    assert "resharding_example.py would need 22.4 GB" in plan_command("--config", config, *arguments, status=3).stderr


def test_the_traps_of_a_gpt_neo_config(tmp_path):
    def spec(**changes):
        return read_config(write_json(tmp_path / "config.json", NEO_2_7B | changes)).spec

    assert spec() == read_config(bundled_configs()["gpt-neo-2.7b"]).spec
    assert spec(n_head="20", activation_function="selu", mesh_shape=None, datasets=["unheard of"]) == spec()
    assert spec(rotary_emb=False).rotary_dims == 128
    with pytest.raises(InputError, match="moe_layers"):
        spec(moe_layers=[2])

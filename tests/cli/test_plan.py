"""What `launch plan` prints, and the example of a run on a TPU pod."""

import json
import re
import subprocess

import pytest
from typer.testing import CliRunner

from launcher.cli.app import app
from launcher.errors import InputError
from tests.command import LAUNCH, ROOT, launch
from tests.hosts import GIB, FakeCard, add_gpus
from tests.opening import planning
from tests.originals import GPT_J_6B, NEO_2_7B, write_json
from tests.plans import plan_command


def test_where_nothing_fits_it_says_what_would(tmp_path):
    config = write_json(tmp_path / "config.json", NEO_2_7B)
    result = plan_command("--config", config, "--devices", "gpu-6GiB:1", "--format", "json", status=3)
    assert json.loads(result.stdout)["fits"] is False
    assert all(words in result.stderr for words in ("GB short", "--precision int8", "more devices: 2 x"))
    arguments = ("--devices", "gpu-6GiB:1", "--precision", "int8", "--output", tmp_path / "new.json")
    assert "gpt-neo itself needs" in plan_command("--config", config, *arguments, status=3).stderr
    assert not (tmp_path / "new.json").exists()


@pytest.mark.parametrize("devices", ["v100-32GiB:2", "rtx3090:3", "rtx4090:4", "v100:5", "t4:6", "t4:7", "t4:8"])
def test_neox_20b_fits_on_2_to_8_cards_that_are_each_too_small(devices):
    best = planning("gpt-neox-20b", devices).best
    weights = 2 * 20_554_567_680  # in float16
    assert not best.shortfall
    assert weights > best.plan.devices[0].memory_bytes
    assert best.plan.mesh.model > 1
    assert weights < best.memory.total * best.plan.mesh.model < 1.5 * weights


def bars(report):
    return [line for line in report.splitlines() if "[█" in line]


def test_the_report_draws_like_devices_once_and_gives_its_reason():
    report = plan_command("--config", "gpt-j-6b", "--devices", "tpu-v3-32", "--mesh", "data:4,model:8").stdout
    (bar,) = bars(report)
    assert "tpu:0 to tpu:31" in bar and "·] " in bar
    assert "4 replicas, each split over 8 devices" in report and "it was asked for" in report


def test_an_overfull_bar_sticks_out_by_the_shortfall():
    result = plan_command("--config", "gpt-j-6b", "--devices", "cpu-20GB", status=3)
    (bar,) = bars(result.stdout)
    need, excess = re.search(r"\]!{4,8} ([\d.]+) GB of 19.0 GB: ([\d.]+) GB over", bar).groups()
    assert float(need) > 24.2  # the weights, in float32
    assert float(excess) == pytest.approx(float(need) - 19, abs=0.1)
    assert f"{excess} GB short" in result.stderr


def test_cards_with_other_room_get_bars_of_their_own(host, monkeypatch):
    add_gpus(host, monkeypatch, FakeCard("GPU-a"), FakeCard("GPU-b", users={1: 70 * GIB}), FakeCard("GPU-c"))
    report = CliRunner().invoke(app, ["plan", "--config", "gpt-j-6b", "--mesh", "model:3"]).output
    assert [re.search(r"gpu:\S+", bar)[0] for bar in bars(report)] == ["gpu:1", "gpu:0,2"]


def test_unlike_cards_suit_us_but_not_mesh_transformer_jax(host, monkeypatch, tmp_path):
    add_gpus(host, monkeypatch, FakeCard("GPU-a", "NVIDIA A100"), FakeCard("GPU-b", "NVIDIA T1000", 4 * GIB))
    report = CliRunner().invoke(app, ["plan", "--config", str(write_json(tmp_path / "6B.json", GPT_J_6B))]).output
    assert "on NVIDIA A100, since" in report and "XLA refuses unlike ones" in report


def test_an_unknown_card_gets_the_known_ones():
    with pytest.raises(InputError, match=r"(?s)'a6000:2'.*t4, v100.*h200.*gpu-48GiB.*v5e.*cpu-16GiB"):
        planning("gpt2", "a6000:2").require_fit()


@pytest.mark.parametrize(
    ("config", "devices", "own_keys"),
    [
        (NEO_2_7B, "a100:2", "mesh_shape layout gpu_ids original_bytes_per_device"),
        (NEO_2_7B, "tpu-v3-8", "mesh_shape layout original_bytes_per_device"),
        (GPT_J_6B, "tpu-v3-8", "cores_per_replica tpu_size original_bytes_per_device lean_bytes_per_device"),
    ],
)
def test_the_keys_of_the_json(tmp_path, config, devices, own_keys):
    path = write_json(tmp_path / "config.json", config)
    facts = json.loads(plan_command("--config", path, "--devices", devices, "--format", "json").stdout)
    ours = "mesh devices_used device_ids fits bytes_per_device memory speculation_bytes host_bytes_while_loading"
    assert list(facts) == f"{ours} step_seconds {own_keys} original_fits original_obstacles".split()


def test_shell_output_and_its_failure(tmp_path):
    script = 'eval "$("$@")" && echo "$LAUNCH_MESH|$LAUNCH_DEVICE_IDS|$LAUNCH_LAYOUT|$LAUNCH_GPU_IDS"'
    start = ["sh", "-c", script, "sh", *LAUNCH, "plan", "--format", "shell", "--config"]
    config = write_json(tmp_path / "config.json", NEO_2_7B)
    exported = launch(config, "--devices", "t4:2", "--mesh", "model:2", start=start).stdout
    assert exported == "data:1,model:2|0,1|batch:x,heads:y,intermediate_expanded:y|device:GPU:0 device:GPU:1\n"
    assert launch(config, "--devices", "gpu-1GiB", start=start, status=1).stdout == ""


def test_the_pod_example_keeps_a_prompt_as_text(tmp_path):
    (tmp_path / "launch/scripts").mkdir(parents=True)
    fakes = {
        "gcloud": 'if [ "$4" = describe ]; then echo "a;b"; else exec bash -c "${11}"; fi',
        "launch/scripts/launch": 'echo "$3 $5 $7 $8"',
    }
    for name, body in fakes.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    command = [ROOT / "scripts/example-tpu-pod.sh", "pod", "zone", "it's $(id)"]
    output = subprocess.check_output(command, cwd=tmp_path, env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, text=True)
    assert sorted(output.splitlines()) == [f"a:8476 2 {worker} it's $(id)" for worker in range(2)]

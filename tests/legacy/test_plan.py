"""The planner, `launch plan`, and the configs that it writes for the original tools."""

import json
import random
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import pytest

from launcher import DeviceError, InputError
from launcher.config.dialects import bundled_configs, read_config
from launcher.devices.catalogue import named_hardware
from launcher.legacy.json_edit import with_values
from launcher.legacy.mesh_tensorflow import derive_layout, dimensions, objection
from launcher.legacy.obstacles import find_obstacles
from launcher.legacy.original_plan import OriginalPlan
from launcher.legacy.verify import judge_layouts
from launcher.mesh.axes import MeshShape
from launcher.mesh.memory import Footprint
from launcher.mesh.planner import Demand, rank_meshes
from launcher.mesh.shapes import Work
from tests.command import LAUNCH, ROOT, SHARED, WITHOUT_JAX, launch, refusal
from tests.opening import check_predictions, converted, planning
from tests.originals import GPT_J_6B, NEO_2_7B, save_as_gpt_neo, write_json
from tests.tiny import make_tiny

needs_mtf = pytest.mark.skipif(not find_spec("mesh_tensorflow"), reason="the extra [mtf] is not installed")
RECORDED = SHARED / "data/mtf_layouts.jsonl"


def plan_command(*arguments, **options):
    """With neither JAX nor the network."""
    offline = {"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": "/absent"}
    return launch("plan", *arguments, start=[sys.executable, "-c", WITHOUT_JAX], **offline, **options)


def choice(name, devices, sequences=1, **options):
    spec = read_config(bundled_configs()[name]).spec
    demand = Demand(Footprint(spec, defaultdict(lambda: 4), 4), Work(sequences, 1024), 1024, sequences)
    return rank_meshes(demand, named_hardware(devices) if isinstance(devices, str) else devices, **options)[0]


def test_a_small_model_leaves_devices_idle_until_the_batch_needs_them():
    assert choice("gpt2", "h100:8").plan.mesh == MeshShape(1, 1)
    assert choice("gpt2", "h100:8", sequences=512).plan.mesh == MeshShape(8, 1)
    assert choice("gpt2", "h100:8", every_device=True).plan.mesh.size == 8


def test_a_large_model_is_split_inside_a_host_unless_memory_forbids():
    roomy = choice("gpt-j-6b", "t4:32", sequences=4)
    assert (roomy.shortfall, roomy.plan.across_hosts) == (0, False)
    groups = (replica.devices for replica in roomy.plan.replicas)
    assert all(len({device.host for device in group}) == 1 for group in groups)
    tight = choice("gpt-j-6b", "gpu-3GiB:32")
    assert (tight.shortfall, tight.plan.across_hosts) == (0, True)


def test_a_full_card_is_left_out():
    cards = list(named_hardware("t4:4"))
    cards[1] = replace(cards[1], free_bytes=1 << 30)
    best = choice("gpt-j-6b", cards)
    assert best.shortfall == 0
    assert {device.index for device in best.plan.devices} <= {0, 2, 3}


@pytest.mark.parametrize(
    ("name", "count", "gib", "hosts"),
    [
        ("tpu-v3-8", 8, 16, 1),
        ("tpu-v4-32", 16, 32, 4),
        ("tpu-v5e-16", 16, 16, 4),
        ("H100:4", 4, 79, 1),
        ("gpu-6GiB:1", 1, 6, 1),
    ],
)
def test_hardware_that_is_not_here(name, count, gib, hosts):
    devices = named_hardware(name)
    assert (len(devices), devices[0].memory_bytes >> 30, devices[-1].host + 1) == (count, gib, hosts)


def test_where_nothing_fits_it_says_what_would(tmp_path):
    config = write_json(tmp_path / "config.json", NEO_2_7B)
    result = plan_command("--config", config, "--devices", "gpu-6GiB:1", "--format", "json", status=3)
    assert json.loads(result.stdout)["fits"] is False
    assert all(words in result.stderr for words in ("GB short", "--precision int8", "more devices: 2 x"))
    assert planning(config, "gpu-6GiB:1", precision="int8").facts()["fits"]
    assert planning(config, "gpu-6GiB:2").facts()["fits"]
    with pytest.raises(DeviceError, match="context=512"):
        planning(config, "gpu-11.1GiB:1").require_fit()
    with pytest.raises(DeviceError, match=r"batch=\d"):
        planning(config, "h100:1", batch=500).require_fit()
    arguments = ("--devices", "gpu-6GiB:1", "--precision", "int8", "--output", tmp_path / "new.json")
    assert "gpt-neo itself needs" in plan_command("--config", config, *arguments, status=3).stderr
    assert not (tmp_path / "new.json").exists()


def test_the_report_draws_each_device_and_gives_its_reason():
    report = plan_command("--config", "gpt-j-6b", "--devices", "tpu-v3-8").stdout
    assert report.count("█") > 8
    assert all(words in report for words in ("data:1,model:8", "tpu:7", "fastest"))


@pytest.mark.parametrize("path", sorted(SHARED.glob("configs/*/*.json")), ids=lambda path: path.stem)
def test_every_public_config_plans_on_any_count(path):
    for devices in [f"a100:{count}" for count in (*range(1, 17), 256)] + ["tpu-v3-8", "tpu-v3-256"]:
        plan = planning(path, devices)
        facts = plan.facts() | OriginalPlan(plan).facts()
        assert facts["fits"] or (devices == "a100:1" and path.stem.startswith("gpt3_13B"))
        if "layout" in facts:
            names = facts.get("gpu_ids", ["device:TPU:0"] * len(plan.devices))
            assert objection(plan.preflight.early_spec, plan.batch, facts["mesh_shape"], facts["layout"], names) is None
        else:
            assert len(plan.devices) % facts["cores_per_replica"] == 16 % facts["cores_per_replica"] == 0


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
        cases += [case | {"mesh_shape": derived.mesh_shape, "layout": derived.layout}]
        cases += [case | {"mesh_shape": "x:2,y:1", "layout": guess, "devices": 2}] * ("sequence" not in guess)
        expected += [True] + [objection(spec, batch, "x:2,y:1", guess, ["/gpu:0"] * 2) is None] * (
            "sequence" not in guess
        )
    verdicts = judge_layouts(cases)
    assert [
        (case, verdict) for case, verdict, ok in zip(cases, verdicts, expected, strict=True) if (verdict is None) != ok
    ] == []
    assert not all(expected)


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
    assert "--overwrite" in refusal("plan", *arguments, "--output", output)
    assert "would replace the input" in refusal("plan", *arguments, "--output", config, "--overwrite")


@needs_mtf
def test_verify(tiny, tmp_path):
    arguments = ("--config", save_as_gpt_neo(tiny, tmp_path), "--devices", "cpu:4", "--mesh", "data:2,model:2")
    assert "lowered and ran a layer on x:2,y:2" in plan_command(*arguments, "--batch", 2, "--verify").stderr


def test_another_shard_count_needs_a_conversion(tmp_path):
    config = write_json(tmp_path / "config.json", GPT_J_6B)
    assert not any(each.is_certain for each in find_obstacles(OriginalPlan(planning(config, "tpu-v3-32"))))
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
    plan_command("--config", config, *options, "--for-command", "python device_sample.py", status=2, **settings)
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


def test_a_rewritten_config_has_the_tensors_own_vocabulary_and_type(tmp_path):
    tiny, output = make_tiny(tmp_path / "source", "gpt_neo", dtype="bfloat16"), tmp_path / "new.json"
    arguments = ("--config", save_as_gpt_neo(tiny, tmp_path / "run", n_vocab=300), "--output", output)
    assert "bfloat16 weights on a CPU" in plan_command(*arguments, "--devices", "cpu", status=3).stderr
    assert not output.exists()
    assert "n_vocab must be 262" in plan_command(*arguments, "--devices", "t4:1").stdout
    assert json.loads(output.read_text()).items() >= {"n_vocab": 262, "precision": "bfloat16"}.items()


def test_the_traps_of_a_gpt_neo_config(tmp_path):
    def spec(**changes):
        return read_config(write_json(tmp_path / "config.json", NEO_2_7B | changes)).spec

    assert spec() == read_config(bundled_configs()["gpt-neo-2.7b"]).spec
    assert spec(n_head="20", activation_function="selu", mesh_shape=None, datasets=["unheard of"]) == spec()
    assert spec(rotary_emb=False).rotary_dims == 128
    with pytest.raises(InputError, match="moe_layers"):
        spec(moe_layers=[2])


def test_shell_output_and_its_failure(tmp_path):
    script = 'eval "$("$@")" && echo "$LAUNCH_MESH|$LAUNCH_DEVICE_IDS|$LAUNCH_LAYOUT|$LAUNCH_GPU_IDS"'
    start = ["sh", "-c", script, "sh", *LAUNCH, "plan", "--format", "shell", "--config"]
    config = write_json(tmp_path / "config.json", NEO_2_7B)
    exported = launch(config, "--devices", "t4:2", "--mesh", "model:2", start=start).stdout
    assert exported == "data:1,model:2|0,1|batch:x,heads:y,intermediate_expanded:y|device:GPU:0 device:GPU:1\n"
    assert launch(config, "--devices", "gpu-1GiB", start=start, status=1).stdout == ""


def test_the_wrapper_runs_a_command_on_the_rewritten_config(tiny, tmp_path):
    (stand_in := tmp_path / "launch").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m launcher "$@"\n')
    stand_in.chmod(0o755)
    show = "import json, sys; print(json.load(open(sys.argv[1][8:]))['mesh_shape'], sys.argv[2:]); sys.exit(7)"
    own = (sys.executable, "-c", show, "--model={config}", "{gpu_ids}", "$(a b)")
    options = (save_as_gpt_neo(tiny, tmp_path / "run"), "--devices", "t4:2", "--mesh", "model:2")
    wrapped = partial(launch, *options, "--", *own, start=[ROOT / "scripts/with-mesh"], cwd=tmp_path, LAUNCH=stand_in)

    stale = wrapped(status=2)
    assert stale.stdout == "" and "random weights" in stale.stderr
    subprocess.run(["sh", "-c", stale.stderr.splitlines()[-1]], check=True)
    assert wrapped(status=7).stdout == "x:1,y:2 ['device:GPU:0', 'device:GPU:1', '$(a b)']\n"

    (tmp_path / "configs/dataset_configs").mkdir(parents=True)  # as in gpt-neo's own folder
    (tmp_path / "run/model.ckpt-1000.index").unlink()
    (tmp_path / "run/model.ckpt-1000.data-00000-of-00001").unlink()
    doomed = wrapped(status=2)
    assert doomed.stdout == "" and all(words in doomed.stderr for words in ("holds no checkpoint", "mine.json"))


def test_the_stand_in_takes_the_originals_command_line(tiny, tmp_path):
    config = save_as_gpt_neo(tiny, tmp_path / "run", predict_batch_size=2, predict_max_steps=5)
    (config.parent / "tokenizer.json").write_bytes((tiny.folder / "tokenizer.json").read_bytes())
    (tmp_path / "f.txt").write_text("in the\n")
    flags = ("--predict", "--prompt", "f.txt", "--gpu_ids", "device:GPU:0", "--model", config)
    start, output = [sys.executable, "-m", "launcher.cli.gpt_neo_main"], tmp_path / "predictions_nosacred_1000.txt"
    assert "no GPU" in launch(*flags, start=start, cwd=tmp_path).stderr
    first = output.read_bytes()
    launch(*flags, "--entmax_sampling", start=start, cwd=tmp_path)
    assert (tmp_path / f"{output.name}.~1~").read_bytes() == first
    for content in (first, output.read_bytes()):
        *samples, rest = content.decode().split(f"\n{'=' * 80}\n")
        assert (len(samples), rest) == (2, "")
        assert all(text.startswith(f"{'=' * 40} SAMPLE {n} {'=' * 40}\nin the\n") for n, text in enumerate(samples))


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


def test_gpt_neo_2_7b_is_planned_onto_a_card_of_3_5_gb_in_int8():
    assert planning("gpt-neo-2.7b", "gpu-3.5GB:1", precision="int8", context=256).facts()["fits"]

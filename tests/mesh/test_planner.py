"""Which mesh the planner chooses."""

from collections import defaultdict
from dataclasses import replace

import pytest

from launcher.config.dialects import bundled_configs, read_config
from launcher.devices.catalogue import named_hardware
from launcher.errors import DeviceError
from launcher.mesh.axes import MeshShape
from launcher.mesh.memory import Footprint
from launcher.mesh.planner import Demand, rank_meshes
from launcher.mesh.shapes import Work
from tests.opening import planning, without_weights
from tests.tiny import make_tiny


def choice(name, devices, sequences=1, **options):
    spec = read_config(bundled_configs()[name]).spec
    demand = Demand(Footprint(spec, defaultdict(lambda: 4), "auto"), Work(sequences, 1024), 1024, sequences)
    return rank_meshes(demand, named_hardware(devices) if isinstance(devices, str) else devices, **options)[0]


def test_a_small_model_leaves_devices_idle_until_the_batch_needs_them():
    assert choice("gpt2", "h100:8").plan.mesh == MeshShape(1, 1)
    assert choice("gpt2", "h100:8", sequences=512).plan.mesh == MeshShape(8, 1)
    assert choice("gpt2", "h100:8", every_device=True).plan.mesh.size == 8


def test_a_large_model_is_split_inside_a_host_unless_memory_forbids():
    roomy = choice("gpt-j-6b", "t4:32", sequences=4)
    assert (roomy.shortfall, roomy.plan.across_hosts) == (0, False)
    assert roomy.plan.mesh.model > 1
    hosts_spanned = {len({device.host for device in replica.devices}) for replica in roomy.plan.replicas}
    assert hosts_spanned == {1}
    tight = choice("gpt-j-6b", "gpu-3GiB:32")
    assert (tight.shortfall, tight.plan.across_hosts) == (0, True)


def test_a_full_card_is_left_out():
    cards = list(named_hardware("t4:4"))
    cards[1] = replace(cards[1], free_bytes=1 << 30)
    best = choice("gpt-j-6b", cards)
    assert best.shortfall == 0
    used = {device.index for device in best.plan.devices}
    assert used <= {0, 2, 3}
    assert len(used) == best.plan.mesh.size >= 2  # 24 GB of weights need two cards of 15 GiB


def ranked(devices, precision="auto", stored_type="float32", mesh=None):
    spec = read_config(bundled_configs()["gpt-j-6b"]).spec
    footprint = Footprint(spec, defaultdict(lambda: 4 if stored_type == "float32" else 2), precision)
    demand = Demand(footprint, Work(16, 2), 128, 16, mesh, stored_type=stored_type)
    return rank_meshes(demand, named_hardware(devices) if isinstance(devices, str) else devices)


@pytest.mark.parametrize(
    ("devices", "widths"),
    [("tpu-v3-8", {1, 2, 4, 8}), ("tpu-v4-8", {1, 2, 4}), ("tpu-v5p-384", {1, 2, 4, 8, 16}), ("h100:3", {1, 2, 3})],
)
def test_the_model_axis_fits_the_links(devices, widths):
    assert {each.plan.mesh.model for each in ranked(devices)} == widths


def test_any_mesh_of_cards_may_be_asked_for():
    assert [each.plan.mesh for each in ranked("t4:8", mesh=MeshShape(1, 7))] == [MeshShape(1, 7)]


@pytest.mark.parametrize("mesh", [MeshShape(1, 3), MeshShape(3, 2), MeshShape(7, 1)], ids=str)
def test_a_mesh_that_is_no_box_of_a_tpu_is_refused(mesh):
    with pytest.raises(DeviceError, match=f"takes {mesh.size} of the TPU's 8 devices"):
        ranked("tpu-v5e-8", mesh=mesh)


def test_the_planner_takes_1_2_4_or_8_of_a_tpus_devices():
    assert {each.plan.mesh.size for each in ranked("tpu-v5e-8")} == {1, 2, 4, 8}
    assert {choice("gpt2", "tpu-v3-8", sequences).plan.mesh.size for sequences in (3, 6, 7, 192)} <= {1, 2, 4, 8}


def test_unlike_cards_share_no_mesh():
    names = ["NVIDIA T1000", "NVIDIA A100", "NVIDIA T1000", "NVIDIA T1000"]
    cards = [replace(card, kind=name) for card, name in zip(named_hardware("t4:4"), names, strict=True)]
    assert {len({card.kind for card in each.plan.devices}) for each in ranked(cards)} == {1}
    assert [card.kind for card in choice("gpt2", cards).plan.devices] == ["NVIDIA A100"]
    assert {card.kind for card in choice("gpt-j-6b", cards).plan.devices} == {"NVIDIA T1000"}  # it needs two
    with pytest.raises(DeviceError, match=r"needs 4 cards of one kind.*3 x NVIDIA T1000, NVIDIA A100"):
        ranked(cards, mesh=MeshShape(1, 4))


@pytest.mark.parametrize(
    ("devices", "precision", "stored_type", "teraflops"),
    [
        ("h100", "auto", "float32", 67),
        ("h100", "auto", "bfloat16", 989 / 3),
        ("h100", "auto", "float16", 989 / 2),
        ("h100", "int4", "float32", 989),
        ("t4", "bfloat16", "float32", 8),
        ("t4", "int8", "bfloat16", 65),
        ("tpu-v5e-1", "bfloat16", "float32", 197),
        ("tpu-v5e-1", "auto", "float16", 197 / 6),
    ],
)
def test_a_step_is_timed_at_the_rate_of_the_type_in_use(devices, precision, stored_type, teraflops):
    (only,) = ranked(devices, precision, stored_type, MeshShape(1, 1))
    rows = 16 / round(only.seconds / only.step.total)
    multiplied_weights = 28 * 12 * 4096**2 + 4096 * 50400
    assert only.step.arithmetic == pytest.approx(2 * rows * multiplied_weights / (teraflops * 1e12), rel=0.01)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_plan_takes_the_type_from_the_files_or_else_the_config(tmp_path, dtype):
    tiny = make_tiny(tmp_path, dtype=dtype)
    assert planning(tiny.folder, "t4").best.plan.demand.stored_type == dtype
    tiny.config["dtype"] = dtype
    assert planning(without_weights(tiny.save()).folder, "t4").best.plan.demand.stored_type == dtype

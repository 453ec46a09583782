"""Which mesh the planner chooses."""

from collections import defaultdict
from dataclasses import replace

from launcher.config.dialects import bundled_configs, read_config
from launcher.devices.catalogue import named_hardware
from launcher.mesh.axes import MeshShape
from launcher.mesh.memory import Footprint
from launcher.mesh.planner import Demand, rank_meshes
from launcher.mesh.shapes import Work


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

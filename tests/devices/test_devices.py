"""Discovery of devices, on mock hosts."""

import os
from functools import partial

import pynvml
import pytest

from launcher.devices.cpu import instruction_set, memory_limits, usable_cores
from launcher.devices.host import Host
from launcher.errors import DeviceError
from tests.hosts import GIB, FakeCard, add_gpus, admitted, checked, fake_nvml


@pytest.fixture
def gpus(host, monkeypatch):
    return partial(add_gpus, host, monkeypatch)


@pytest.mark.parametrize(
    ("generation", "kind", "count", "gib"),
    [
        ("v2", "TPU v2", 8, 8),
        ("v3", "TPU v3", 8, 16),
        ("v4", "TPU v4", 4, 32),
        ("v5e", "TPU v5 lite", 4, 16),
        ("v5p", "TPU v5", 4, 95),
        ("v6e", "TPU v6 lite", 4, 32),
        ("7x", "TPU7x", 8, 96),
    ],
)
def test_each_tpu_generation(host, generation, kind, count, gib):
    host.add_tpus(generation)
    devices, checks = host.doctor()
    assert devices == [{"platform": "tpu", "kind": kind, "memory_bytes": gib * GIB}] * count
    assert checks["tpu"]["status"] == "ok"
    assert "not started" in checks["jax"]["summary"]


@pytest.mark.parametrize(
    ("name", "value", "count"),
    [
        ("TPU_VISIBLE_CHIPS", "3,1", 4),
        ("TPU_VISIBLE_DEVICES", "0", 2),
        ("TPU_CHIPS_PER_PROCESS_BOUNDS", "1,2,1", 4),
        ("TPU_CHIPS_PER_HOST_BOUNDS", "1,1,1", 2),
        ("TPU_VISIBLE_CHIPS", "4", 0),
        ("TPU_VISIBLE_CHIPS", "0,1,2", 0),
        ("TPU_CHIPS_PER_PROCESS_BOUNDS", "1,3,1", 0),
        ("TPU_CHIPS_PER_PROCESS_BOUNDS", "2,4,1", 0),
    ],
)
def test_tpu_visibility(host, monkeypatch, name, value, count):
    host.add_tpus()
    monkeypatch.setenv(name, value)
    assert len(Host().tpus.devices) == count
    assert checked("tpu").fix == (None if count else f"unset {name}")


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, "aa1 ab2 c3"),
        ("2,0", "c3 aa1"),
        ("0,2,-1,1", "aa1 c3"),
        ("1, 7, 0", "ab2"),
        ("GPU-c,GPU-ab", "c3 ab2"),
        ("GPU-a", ""),
        ("0,0", ""),
        ("", ""),
    ],
)
def test_cuda_visible_devices(gpus, monkeypatch, setting, expected):
    gpus(*(FakeCard(f"GPU-{name}") for name in ("aa1", "ab2", "c3")))
    if setting is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [card.uuid[4:] for card in Host().nvidia.visible] == expected.split()


def test_cuda_numbers_the_fastest_card_first(gpus, monkeypatch):
    gpus(FakeCard("GPU-a", "slow", cores=10), FakeCard("GPU-b", "fast"))
    assert admitted("gpu:0").devices[0].kind == "fast"
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert admitted("gpu:0").devices[0].kind == "slow"


@pytest.mark.parametrize(("setting", "gib"), [("0", 10), ("MIG-y2,MIG-x1", 20), ("MIG-GPU-a/2/0", 20)])
def test_mig_gives_one_instance(gpus, monkeypatch, setting, gib):
    gpus(FakeCard("GPU-a", instances=[FakeCard("MIG-x1", total=10 * GIB), FakeCard("MIG-y2", total=20 * GIB)]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [device.memory_bytes for device in admitted().devices] == [gib * GIB]


def test_wsl2_without_an_nvidia_card_is_a_cpu_machine(host, monkeypatch):
    host.write("/dev/dxg")
    fake_nvml(monkeypatch, [], init_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    admission = admitted()
    assert [device.platform for device in admission.devices] == ["cpu"]
    assert admission.notices == ()


def test_amd(host, monkeypatch):
    host.add_amd(cards=3)
    assert "3 x AMD gfx90a without a ROCm plugin" in admitted().notices[0]
    monkeypatch.syspath_prepend(host.add_packages(jax_rocm7_plugin="0.10.2"))
    with pytest.raises(DeviceError, match="/dev/kfd"):
        admitted()
    host.write("/dev/kfd")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "2,GPU-0000000000000002")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert [(device.backend, device.memory_bytes) for device in admitted().devices] == [("rocm", 2 * GIB)]


@pytest.mark.parametrize(
    ("settings", "cards"),
    [
        ({"CUDA": "2,0"}, {0: 3, 1: 1}),
        ({"CUDA": "2,0", "HIP": "1"}, {0: 2}),
        ({"CUDA": "1", "ROCR": "2,0"}, {0: 1}),
        ({"ORDINAL": "1,2"}, {1: 2, 2: 3}),
        ({"ORDINAL": "0", "CUDA": "1"}, {0: 2}),
        ({"ORDINAL": "1,2", "ROCR": "1,2"}, {0: 2, 1: 3}),
        ({"CUDA": "-1"}, {}),
        ({"CUDA": "2", "ORDINAL": "2", "ROCR": "2"}, {}),  # Slurm's default, where no control group hides cards
    ],
)
def test_the_variables_that_choose_amd_cards(host, monkeypatch, settings, cards):
    """`cards` gives the GiB of each of HIP's numbers."""
    host.add_amd(cards=3)
    host.write("/dev/kfd")
    monkeypatch.syspath_prepend(host.add_packages(jax_rocm7_plugin="0.10.2"))
    for name, value in settings.items():
        monkeypatch.setenv("GPU_DEVICE_ORDINAL" if name == "ORDINAL" else f"{name}_VISIBLE_DEVICES", value)
    assert {device.index: device.memory_bytes // GIB for device in Host().amd.devices} == cards
    assert checked("amd").fix == (None if cards else "unset CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        (
            "0::/jobs/one",
            {"jobs/cpu.max": "250000 100000", "jobs/one/cpu.max": "max 100000", "jobs/memory.max": 4 * GIB}
            | {"jobs/one/memory.max": "max", "jobs/memory.stat": f"anon {GIB}\nfile {2 * GIB}"},
        ),
        (
            "5:memory:/docker/x\n3:cpu,cpuacct:/docker/x",  # a container sees its own group at the mount's root
            {"cpu,cpuacct/cpu.cfs_quota_us": 300000, "cpu,cpuacct/cpu.cfs_period_us": 100000}
            | {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.stat": f"total_rss {GIB}"}
            | {"memory/docker/memory.limit_in_bytes": 9223372036854771712},
        ),
    ],
    ids=["v2", "v1"],
)
def test_container_limits(host, monkeypatch, groups, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    host.write("/proc/meminfo", f"MemTotal: {64 << 20} kB\nMemAvailable: {60 << 20} kB")
    host.write("/proc/cpuinfo", "model name\t: Xeon\nflags\t\t: sse2 avx2 avx512f")
    assert (usable_cores(), memory_limits(), instruction_set()) == (64, (64 * GIB, 60 * GIB), "AVX-512")
    host.write("/proc/self/cgroup", groups)
    for name, content in files.items():
        host.write(f"/sys/fs/cgroup/{name}", content)
    assert (usable_cores(), memory_limits()) == (3, (4 * GIB, 3 * GIB))

"""Discovery, and which devices a run gets, on mock hosts."""

import os
from importlib.metadata import version

import pynvml
import pytest

import launcher
from launcher.devices.cpu import instruction_set, memory_limits, usable_cores
from launcher.devices.host import Host
from launcher.devices.request import DeviceRequest
from launcher.doctor.examine import examine
from launcher.doctor.gate import admit
from launcher.errors import BusyError, DeviceError
from launcher.options import ModelOptions, RunOptions
from launcher.preflight.admission import plan_run
from launcher.preflight.stages import Preflight
from launcher.runtime.devices import runtime_settings
from tests.hosts import GIB, FakeCard, fake_nvml, holding


def admitted(devices="auto"):
    return admit(Host(), DeviceRequest.parse(devices))


def checked(name):
    return dict(examine(Host(), None, [name]))[name]


@pytest.fixture
def gpus(host, monkeypatch):
    """Gives the host these cards, and a plugin for them."""

    def add(*cards, plugin="cuda13", plugin_version=None, **options):
        host.add_nvidia()
        fake_nvml(monkeypatch, cards, **options)
        plugins = {f"jax_{plugin}_plugin": plugin_version or version("jaxlib")} if plugin else {}
        monkeypatch.setattr(
            "launcher.doctor.checks.gpu_plugin.cuda_plugins",
            lambda: {k.replace("_", "-"): v for k, v in plugins.items()},
        )

    return add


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
        ("TPU_CHIPS_PER_PROCESS_BOUNDS", "2,4,1", 0),
    ],
)
def test_tpu_visibility(host, monkeypatch, name, value, count):
    host.add_tpus()
    monkeypatch.setenv(name, value)
    assert len(Host().tpus.devices) == count
    assert checked("tpu").fix == (None if count else f"unset {name}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"TPU_LIBRARY_PATH": "/absent/libtpu.so"}, "does not exist"),
        ({"TPU_LOAD_LIBRARY": "0"}, "forbids loading"),
        ({"JAX_PLATFORMS": "cpu"}, "JAX_PLATFORMS=cpu keeps JAX off"),
        ({"JAX_PLATFORM_NAME": "cpu"}, "unset JAX_PLATFORM_NAME"),
        ({}, "never started"),
    ],
)
def test_a_tpu_that_cannot_start_stops_the_run(host, monkeypatch, tiny, settings, message):
    host.add_tpus()
    for name, value in {"TPU_LIBRARY_PATH": str(host.write("/libtpu.so")), **settings}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(DeviceError, match=f"(?s){message}.*devices='cpu'"):
        launcher.load(tiny)
    assert admitted("cpu").devices[0].platform == "cpu"


def test_a_tpu_without_nodes_runtime_or_a_recent_jax(host, monkeypatch):
    host.add_tpus("8t", nodes=False)
    host.write("/sys/kernel/mm/transparent_hugepage/enabled", "always [madvise] never")
    assert "without /dev/vfio/10, /dev/vfio/11" in checked("tpu").summary
    assert checked("tpu-huge-pages").status == "warn"
    for jax, message in (("0.10.2", "older than the TPU8t"), ("0.12.2", "libtpu is not installed")):
        monkeypatch.setattr("launcher.doctor.checks.tpu_runtime.installed", {"jax": jax}.get)
        assert message in checked("tpu-runtime").summary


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


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({"plugin": None}, {}, r"plugin is not installed.*jax\[cuda13\]"),
        ({"plugin": None, "driver": "535.1"}, {}, r"jax\[cuda12\]"),
        ({"plugin_version": "0.4.1"}, {}, "not compatible with the installed jaxlib"),
        ({"driver": "535.1"}, {}, "does not suit this card or driver"),
        ({"driver": "470.2"}, {}, "too old"),
        ({"init_error": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, {}, "driver does not work.*mismatch"),
        ({}, {"CUDA_VISIBLE_DEVICES": "3"}, "hides every"),
        ({}, {"JAX_PLATFORMS": "cpu,cuda"}, "keeps JAX off"),
        ({}, {"XLA_CLIENT_MEM_FRACTION": ".5", "XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, "JAX refuses"),
    ],
)
def test_a_broken_gpu_stops_the_run(gpus, monkeypatch, options, settings, message):
    gpus(FakeCard("GPU-a"), **options)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(DeviceError, match=f"(?s){message}.*devices='cpu'"):
        admitted()
    assert admitted("cpu").notices == ()


def test_a_container_without_the_nvidia_nodes(host, monkeypatch):
    host.add_nvidia(nodes=False)
    with pytest.raises(DeviceError, match="--gpus all"):
        admitted()
    monkeypatch.setenv("JAX_PLATFORMS", "cuda,cpu")
    assert checked("jax-platforms").status == "warn"


def test_wsl2_without_an_nvidia_card_is_a_cpu_machine(host, monkeypatch):
    host.write("/dev/dxg")
    fake_nvml(monkeypatch, [], init_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    assert admitted().notices == ()


@pytest.mark.parametrize(
    ("capability", "visible", "cause"), [((3, 7), "0", "capability is 3.7"), ((9, 0), "", "hides")]
)
def test_a_gpu_that_jax_can_never_use_gives_a_notice_and_the_cpu(gpus, monkeypatch, capability, visible, cause):
    gpus(FakeCard("GPU-a", capability=capability))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    admission = admitted()
    (notice,) = admission.notices
    assert (admission.devices[0].platform, cause in notice, "\n" in notice) == ("cpu", True, False)
    with pytest.raises(DeviceError, match=cause):
        admitted("gpu")


def test_a_device_asked_for_and_absent(gpus):
    gpus(FakeCard("GPU-a"))
    with pytest.raises(DeviceError, match="has no TPU"):
        admitted("tpu")
    with pytest.raises(DeviceError, match="no usable gpu:1"):
        admitted("gpu:0,1")


def test_the_platform_is_confirmed_once_jax_has_started(gpus, tiny):
    gpus(FakeCard("GPU-a"))
    with pytest.raises(DeviceError, match="JAX cannot start on cuda"):
        launcher.load(tiny)


def test_an_exclusive_card_in_use_is_passed_over_or_waited_for(gpus):
    gpus(FakeCard("GPU-a", users={1: GIB}, mode=pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS), FakeCard("GPU-b"))
    assert [device.index for device in admitted().devices] == [1]
    with pytest.raises(BusyError, match="one process at a time"):
        admitted("gpu:0")


def test_a_shared_gpu_gives_us_what_the_plan_needs(host, gpus, tiny):
    with holding(host.write("/file"), "open") as other:
        card = FakeCard("GPU-a", users={other.pid: 80 * GIB - 1000})
        gpus(card)
        preflight = Preflight(ModelOptions(os.fspath(tiny)), RunOptions())
        with pytest.raises(BusyError, match=f"(?s)held by pid {other.pid}.*devices='cpu'.*\\nwait SECONDS"):
            plan_run(preflight)
        card.users[other.pid] = 70 * GIB
        plan = plan_run(preflight)
        settings = runtime_settings(plan.devices, plan.largest_need(plan.demand.work))
    assert settings["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    assert 0.5 < 80 * float(settings["XLA_CLIENT_MEM_FRACTION"]) < 1


def test_libraries_that_shadow_the_wheels(host, gpus, monkeypatch):
    gpus(FakeCard("GPU-a"))
    monkeypatch.syspath_prepend(host.add_packages(nvidia_cublas="13.1"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(host.write("/driver/libcuda.so.1").parent))
    assert checked("gpu-libraries").status == "ok"
    host.write("/driver/libcusparse.so.11")
    assert checked("gpu-libraries").fix == "unset LD_LIBRARY_PATH"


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


def test_a_mac_gets_a_notice(host, monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    assert "Mac's GPU" in admitted().notices[0]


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


@pytest.mark.parametrize(
    ("settings", "summary"),
    [
        (
            {"SLURM_NTASKS": "4", "SLURM_PROCID": "2", "SLURM_STEP_NODELIST": "n[1-4]"},
            "process 2 of 4 in this Slurm step",
        ),
        ({"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"}, "process 0 of 2 in this Open MPI job"),
        ({"TPU_PROCESS_BOUNDS": "2,2,1", "TPU_WORKER_ID": "3"}, "process 3 of 4 in this TPU slice"),
        ({"SLURM_NTASKS": "4"}, "does not apply"),
    ],
)
def test_clusters(host, monkeypatch, settings, summary):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert summary in checked("cluster").summary

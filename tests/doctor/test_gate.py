"""Which devices a run gets, and what stops it, on mock hosts."""

import os
from functools import partial

import pynvml
import pytest

import launcher
from launcher.errors import BusyError, DeviceError
from launcher.options import ModelOptions, RunOptions
from launcher.preflight.admission import plan_run
from launcher.preflight.stages import Preflight
from launcher.runtime.devices import runtime_settings
from tests.hosts import GIB, FakeCard, add_gpus, admitted, checked, holding


@pytest.fixture
def gpus(host, monkeypatch):
    return partial(add_gpus, host, monkeypatch)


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
    compat = host.write("/compat/libcuda.so.1").parent
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{host.root}/driver:{compat}")
    assert checked("gpu-libraries").fix == f"export LD_LIBRARY_PATH={compat}"


def test_a_mac_gets_a_notice(host, monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    assert "Mac's GPU" in admitted().notices[0]


@pytest.mark.parametrize("jax", [None, "0.4.38"])
def test_an_intel_mac_is_told_that_no_jax_suits_it(host, monkeypatch, jax):
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("launcher.doctor.checks.versions.installed", {"jax": jax, "jaxlib": jax}.get)
    with pytest.raises(DeviceError, match="Intel Mac") as refusal:
        admitted()
    assert "pip" not in str(refusal.value)


@pytest.mark.parametrize("name", ["JAX_BACKEND_TARGET", "COLAB_TPU_ADDR"])
def test_old_colabs_remote_tpu(host, monkeypatch, name):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    monkeypatch.setenv(name, "grpc://127.0.0.1:1")
    result = checked("environment")
    assert (result.status, result.fix) == ("warn", f"unset {name}")

"""`launch doctor`: its report, the JAX probe and the checks of a model."""

import os
import re
import sys

import pytest

from launcher.devices.host import Host
from launcher.doctor.examine import examine
from launcher.doctor.table import CHECKS
from tests.command import ROOT, launch, refusal
from tests.tiny import make_tiny

MODEL_CHECKS = ("config", "checkpoint", "tokenizer", "fit")
# A JAX whose plugin fails as the CUDA one does: logged, followed by the vague hint, and then the CPU.
FAILING_PLUGIN = """
import logging, types
def local_devices():
    log = logging.getLogger("jax._src.xla_bridge")
    log.error("Jax plugin configuration error", exc_info=RuntimeError("Unable to load cuSPARSE. Is it installed?"))
    log.warning("An NVIDIA GPU may be present on this machine")
    return [types.SimpleNamespace(platform="cpu", device_kind="cpu")]
"""


def test_a_healthy_cpu_machine(host, tiny):
    devices, checks = host.doctor("--config", tiny)
    assert [device["platform"] for device in devices] == ["cpu"]
    assert {"versions", "cpu", "tpu-lock", "cache", "disk", "jax", *MODEL_CHECKS} <= checks.keys()
    assert {name for name, check in checks.items() if check["status"] != "ok"} <= {"disk", "cpu", "apple"}
    assert "[✓] jax " in launch("doctor", "jax").stdout


def test_unknown_checks_are_bad_input():
    assert "Did you mean 'tpu-lock'" in refusal("doctor", "tpulock")
    assert "fit is about a model. Name one with --config" in refusal("doctor", "fit")


def test_a_crashed_check_is_a_result(host, monkeypatch):
    monkeypatch.setattr("launcher.devices.host.find_amd", lambda: 1 / 0)
    results = dict(examine(Host(), None, ["amd", "cache"]))
    assert (results["amd"].status, results["cache"].status) == ("fail", "ok")
    assert "ZeroDivisionError" in results["amd"].summary


@pytest.mark.parametrize(
    ("source", "summary", "fix"),
    [
        ("import time; time.sleep(600)", "did not start within 2 s", "LAUNCH_PROBE_SECONDS"),
        ("import os; os.abort()", "Abort", "pip install"),
        ("raise RuntimeError('cuInit(0) failed: CUDA_ERROR_UNKNOWN')", "CUDA_ERROR_UNKNOWN", "nvidia-smi"),
        (
            FAILING_PLUGIN,
            "JAX gets 1 x cpu, where this machine has 2 x AMD gfx90a\nJax plugin",
            "unset LD_LIBRARY_PATH",
        ),
    ],
    ids=["hang", "crash", "raise", "fall back"],
)
def test_what_the_probe_finds(host, source, summary, fix):
    host.add_amd()
    host.write("/site/jax.py", source)
    site = host.add_packages(jax_rocm7_plugin="0.10.2")
    check = host.doctor("jax", PYTHONPATH=f"{site}:{ROOT}", LAUNCH_PROBE_SECONDS=2)[1]["jax"]
    assert (check["status"], summary in check["summary"], fix in check["fix"]) == ("fail", True, True), check


def test_a_mock_tpu_host_never_imports_jax(host):
    host.add_tpus()
    host.write("/site/jax.py", f"open({str(host.root / 'imported')!r}, 'w')")
    host.doctor(PYTHONPATH=f"{host.root}/site:{ROOT}", TPU_LIBRARY_PATH=host.write("/libtpu.so"))
    assert not (host.root / "imported").exists()


@pytest.mark.parametrize(
    ("settings", "name", "fix"),
    [
        ({"JAX_PLATFORMS": "cuda"}, "jax", "unset JAX_PLATFORMS"),
        ({"JAX_PLATFORMS": "gpu"}, "jax-platforms", "unset JAX_PLATFORMS"),
        ({"XLA_FLAGS": "--xla_force_host_platform_device_count=8"}, "environment", "unset XLA_FLAGS"),
        ({"LAUNCH_CACHE_DIR": os.devnull}, "cache", "export LAUNCH_CACHE_DIR"),
    ],
)
def test_leftover_settings(host, settings, name, fix):
    assert host.doctor(name, **settings)[1][name]["fix"].startswith(fix)


@pytest.mark.parametrize(("package", "version"), [("jaxlib", "0.4.1"), ("tokenizers", "1.0.1")])
def test_versions_out_of_step(host, tiny, package, version):
    path = f"{host.add_packages(**{package: version})}:{ROOT}"
    check = host.doctor("versions", PYTHONPATH=path)[1]["versions"]
    assert (check["status"], version in check["summary"], package in check["fix"]) == ("fail", True, True)
    assert check["summary"] in refusal("predict", "--config", tiny, "a", status=3, PYTHONPATH=path)


def test_a_model_gets_the_message_that_predict_gives(host, tmp_path):
    tiny = make_tiny(tmp_path, tokenizer=False)
    assert host.doctor("--config", tiny, "tokenizer")[1]["tokenizer"]["status"] == "warn"
    os.truncate(tmp_path / "model.safetensors", 9000)
    _, checks = host.doctor("--config", tiny, *MODEL_CHECKS)
    assert [check["status"] for check in checks.values()] == ["ok", "fail", "fail", "fail"]
    assert checks["checkpoint"]["summary"] in refusal("predict", "--config", tiny, "a")
    assert "until checkpoint passes" in checks["fit"]["summary"]


def test_a_model_that_does_not_fit(host, tiny):
    host.write("/proc/meminfo", "MemTotal: 1000 kB\nMemAvailable: 500 kB")
    check = host.doctor("--config", tiny, "fit")[1]["fit"]
    assert check["status"] == "fail"
    assert "has 0.5 MB to spare" in check["summary"]


def test_every_check_is_documented():
    page = (ROOT / "docs/doctor.md").read_text("utf-8")
    table = page.partition("| Check | Looks at |")[2].partition("\n\n")[0]
    assert re.findall(r"^\| `(.*?)` \|", table, re.MULTILINE) == [check.name for check in CHECKS]


def test_each_check_is_one_file_and_one_line_of_the_table():
    files = sorted(path.stem for path in (ROOT / "launcher/doctor/checks").glob("[a-z]*.py"))
    assert files == sorted(check.name.replace("-", "_") for check in CHECKS)
    for check in CHECKS:
        assert check.function.__module__ == f"launcher.doctor.checks.{check.name.replace('-', '_')}"


def test_the_checks_of_a_machine_import_nothing_heavy(host):
    start = [sys.executable, "-X", "importtime", "-m", "launcher"]
    timings = launch("doctor", "versions", "cpu", "tpu-lock", "gpu", start=start).stderr
    imported = {line.rpartition("|")[2].strip() for line in timings.splitlines()}
    assert "launcher.doctor.table" in imported
    assert not imported & {"numpy", "tokenizers", "jax", "numba", "huggingface_hub"}


@pytest.mark.parametrize(
    ("package", "version", "status"),
    [("jax", "0.13.0", "fail"), ("llvmlite", "0.51.0", "fail"), ("numba", "0.69.0", "warn")],
)
def test_an_untested_version(host, monkeypatch, package, version, status):
    # With no requirements of their own, jax and numba are in step with any jaxlib and llvmlite.
    monkeypatch.syspath_prepend(host.add_packages(**{"jax": "0.10.2", "numba": "0.62.0", package: version}))
    result = dict(examine(Host(), None, ["versions"]))["versions"]
    assert result.status == status
    assert result.summary.startswith(f"{package} {version} is outside the versions")
    assert f"pip install '{package}>=" in result.fix

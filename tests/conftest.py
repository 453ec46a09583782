import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

# Compiling is most of the suite's time, and these make it several times as quick. Each has XLA's own value second.
_QUICK_COMPILING = {
    "xla_backend_optimization_level": (0, 3),
    "xla_cpu_use_fusion_emitters": (False, True),
    "xla_llvm_disable_expensive_passes": (True, False),
    "xla_llvm_enable_alias_scope_metadata": (False, True),
    "xla_llvm_enable_noalias_metadata": (False, True),
    "xla_llvm_enable_invariant_load_metadata": (False, True),
}

# Before JAX is imported: eight virtual devices, one cache of compiled code, and a host with no accelerator.
_SCRATCH = tempfile.TemporaryDirectory(prefix="launch-tests-")
for _name in list(os.environ):
    if _name.startswith(("JAX_", "XLA_", "TPU_", "CUDA_", "SLURM_", "OMPI_", "LAUNCH_")):
        del os.environ[_name]
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "8",
    "OPENBLAS_NUM_THREADS": "1",  # its idle threads spin in every process that imports NumPy
    "LAUNCH_CACHE_DIR": str(Path(__file__).parent.parent / ".pytest_cache/launch"),  # for every test, and the next run
    "LAUNCH_WEIGHTS_CACHE_GB": "0",  # or what a test reads and logs would depend on those before it
    "LAUNCH_SYSROOT": _SCRATCH.name,
}
if os.environ.get("TEST_ON_ACCELERATOR"):  # for the numeric tests, which then take the machine's own devices
    del os.environ["JAX_PLATFORMS"], os.environ["LAUNCH_SYSROOT"]
elif version("jaxlib").startswith("0.10."):  # later ones lack the second flag, and abort on it
    _flags = [f"--{name}={str(quick).lower()}" for name, (quick, _) in _QUICK_COMPILING.items()]
    os.environ["XLA_FLAGS"] = " ".join([*_flags, "--xla_cpu_parallel_codegen_split_count=1"])

import jax  # noqa: E402, F401 - launcher.load leaves the settings of an imported JAX alone

import launcher  # noqa: E402
from launcher.runtime import compile_cache  # noqa: E402
from tests.hosts import MockHost  # noqa: E402
from tests.network import two_hosts  # noqa: E402, F401 - a fixture
from tests.storage import storage  # noqa: E402, F401 - a fixture
from tests.tiny import make_tiny  # noqa: E402


def pytest_unconfigure():
    _SCRATCH.cleanup()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A GPT-Neo with a tokenizer, which no test may change."""
    return make_tiny(tmp_path_factory.mktemp("tiny"), "gpt_neo")


@pytest.fixture(scope="session")
def model(tiny):
    return launcher.load(tiny)


@pytest.fixture(params=["numba", "jax"])
def kernels(request, monkeypatch):
    """Runs a test on the CPU kernels, and on the XLA kernels that accelerators use."""
    if request.param == "jax":
        monkeypatch.setenv("LAUNCH_KERNELS", "jax")
    return request.param


@pytest.fixture
def optimized(monkeypatch):
    """Compiles as a user's run does, for tests of what depends on the machine code: last bits, and real models."""
    if "XLA_FLAGS" in os.environ:
        usual = {name: value for name, (_, value) in _QUICK_COMPILING.items()}
        monkeypatch.setattr(compile_cache, "_CPU_OPTIONS", compile_cache._CPU_OPTIONS | usual)


@pytest.fixture
def host(monkeypatch):
    """An empty mock host, in a folder that other users can enter."""
    with tempfile.TemporaryDirectory(prefix="launch-host-") as root:
        os.chmod(root, 0o755)
        monkeypatch.setenv("LAUNCH_SYSROOT", root)
        monkeypatch.delenv("JAX_PLATFORMS")
        yield MockHost(Path(root))

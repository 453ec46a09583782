"""Private interfaces are used in one module each, which refuses a version that has not been tested."""

import re
import sys

import pytest

from tests.command import ROOT, launch

CPU = "launcher/model/kernels/cpu"
HOMES = {
    "jax": ("launcher/runtime/jax_internals.py", r"jax\._src|jax\.experimental|from jaxlib|jax\.config\.values"),
    "numba": (f"{CPU}/source/numba_internals.py", r"numba\.core|cgutils|_nrt|native_name|StarArgTuple"),
    "llvmlite": (f"{CPU}/llvm.py", r"llvmlite import binding|llvmlite\.binding"),
}


@pytest.mark.parametrize("library", HOMES)
def test_only_one_module_uses_them(library):
    home, pattern = HOMES[library]
    users = [path for path in ROOT.glob("launcher/**/*.py") if re.search(pattern, path.read_text())]
    assert users == [ROOT / home]


@pytest.mark.parametrize("library", HOMES)
def test_an_untested_version_is_a_clear_error(tiny, tmp_path, library):
    script = f"import {library}; {library}.__version__ = '99.0'; from launcher.cli.app import main; main()"
    start = [sys.executable, "-c", script]
    result = launch("predict", "--config", tiny.folder, "a", start=start, status=3, LAUNCH_CACHE_DIR=tmp_path)
    assert re.search(f"{library} 99.0.*pip install", result.stderr, re.DOTALL)

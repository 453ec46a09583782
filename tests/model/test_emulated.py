"""The CPU kernels' machine code for other processors, under emulators. tests/emulation/checks.py has the checks."""

import os
import subprocess
import sys

import pytest

from tests.command import ROOT, environment
from tests.emulation.emulators import missing_tools
from tests.emulation.processors import PROCESSORS


@pytest.mark.skipif(not os.environ.get("TEST_EMULATED"), reason="it takes minutes; set TEST_EMULATED=1")
@pytest.mark.parametrize("name", PROCESSORS)
def test_kernels_on_an_emulated_processor(name):
    missing = missing_tools(PROCESSORS[name].emulator)
    if missing:
        pytest.skip(f"needs {', '.join(missing)}")
    command = [sys.executable, "-m", "tests.emulation", name]
    result = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr

"""`python -m tests.emulation PROCESSOR [pytest's options]` runs `checks.py` on one emulated processor.

Each processor takes a process of its own, since the kernels' layout is fixed when they are imported. It needs LLVM's
`llvm-mc` and `ld.lld`, and for x86 Bochs 3.1 with its debugger and `term` display, or for Arm `qemu-aarch64`.
Debian's packages are llvm, lld, bochs, bochs-term and qemu-user; its Bochs 3.1 is in unstable.
"""

import argparse
import os
import sys
from pathlib import Path

import pytest

from tests.emulation.emulators import missing_tools
from tests.emulation.processors import PROCESSORS, compile_for


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.emulation")
    parser.add_argument("processor", choices=PROCESSORS)
    arguments, options = parser.parse_known_args()
    processor = PROCESSORS[arguments.processor]
    missing = missing_tools(processor.emulator)
    if missing:
        sys.exit(f"{arguments.processor} needs {', '.join(missing)}")

    here = Path(__file__).parent
    os.environ.setdefault("LAUNCH_CACHE_DIR", str(here.parent.parent / ".pytest_cache/launch"))
    os.environ |= {"JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1", "TEST_PROCESSOR": arguments.processor}
    compile_for(processor)
    sys.exit(pytest.main([str(here / "checks.py"), "-q", "--noconftest", "-p", "no:cacheprovider", *options]))


if __name__ == "__main__":
    main()

"""Times discovery among 2,000 processes, and the commands that should answer at once."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from launcher.devices.host import Host
from launcher.devices.request import DeviceRequest
from launcher.doctor.gate import admit


def report(label: str, action: Callable[[], object]) -> None:
    times = []
    for _ in range(8):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    print(f"| {label} | {1000 * median(times[1:]):.0f} ms |")


def command(*arguments: str) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, "-m", "launcher", *arguments], capture_output=True, check=True)


def mock_tpu_host(root: Path) -> None:
    """A v3-8 with this machine's real processes, since only a TPU host has them searched."""
    for chip in range(4):
        entry = root / f"sys/bus/pci/devices/0000:00:0{chip}.0"
        entry.mkdir(parents=True)
        (entry / "vendor").write_text("0x1ae0")
        (entry / "device").write_text("0x0027")
        (root / "dev").mkdir(exist_ok=True)
        (root / f"dev/accel{chip}").touch()
    (root / "proc").symlink_to("/proc")
    os.environ |= {"LAUNCH_SYSROOT": str(root), "TPU_LIBRARY_PATH": __file__}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| What | Time |\n|---|---|")
    report("`launch --help`", command("--help"))
    report("`launch doctor`", command("doctor"))
    with contextlib.ExitStack() as stack:
        for _ in range(2000):
            sleeper = stack.enter_context(subprocess.Popen(["sleep", "300"]))
            stack.callback(sleeper.kill)
        report("Discovery and a run's checks, among 2,000 processes", lambda: admit(Host(), DeviceRequest()))
        mock_tpu_host(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        report("The same on a mock TPU host, with every open file searched", lambda: admit(Host(), DeviceRequest()))

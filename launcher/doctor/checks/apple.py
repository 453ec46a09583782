"""A Mac, whose GPU JAX cannot use."""

import platform
import sys

from launcher.devices.host import Host
from launcher.doctor.fixes import ACCEPT_THE_CPU
from launcher.doctor.result import Result

NO_WHEELS = Result(
    "fail",
    "launch needs a newer JAX than 0.4.38, the last with wheels for an Intel Mac",
    "# on Apple silicon, use an arm64 Python. On an Intel Mac, use Linux in a container or a virtual machine",
)


def check(_host: Host) -> Result | None:
    if sys.platform == "darwin":
        return Result("warn", "JAX cannot use a Mac's GPU, so models run on the CPU", ACCEPT_THE_CPU)
    return None


def is_intel_mac() -> bool:
    """Whether this Python is built for an Intel Mac, as one under Rosetta also is."""
    return sys.platform == "darwin" and platform.machine() == "x86_64"

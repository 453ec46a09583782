"""A Mac, whose GPU JAX cannot use."""

import sys

from launcher.devices.host import Host
from launcher.doctor.fixes import ACCEPT_THE_CPU
from launcher.doctor.result import Result


def check(_host: Host) -> Result | None:
    if sys.platform == "darwin":
        return Result("warn", "JAX cannot use a Mac's GPU, so models run on the CPU", ACCEPT_THE_CPU)
    return None

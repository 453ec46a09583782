"""Runs JAX in a child process, where a hang or a crash is only a finding."""

import json
import os
import signal
import subprocess
import sys
from typing import Any

from launcher.devices.host import Host
from launcher.devices.request import DeviceRequest
from launcher.devices.sysroot import sysroot
from launcher.errors import DeviceError


def is_admitted(host: Host, request: DeviceRequest) -> bool:
    """Whether a run could start on these devices now."""
    from launcher.doctor.gate import admit  # the gate imports the table, whose checks import this module

    try:
        admit(host, request)
    except DeviceError:
        return False
    return True


def why_not_start_tpu(host: Host) -> str | None:
    """The reason that no child may start JAX on this host, or None."""
    if not host.tpus.chips:
        return None
    if sysroot():
        return "LAUNCH_SYSROOT shows another host's TPU"
    if host.cluster and host.cluster.processes > 1:
        return "the TPU would wait for the slice's other hosts"
    return None if is_admitted(host, DeviceRequest("tpu")) else "the TPU is busy or broken"


def run_child(host: Host, arguments: list[str], seconds: float) -> Any:
    """The JSON that Python prints last with these arguments, or None at the deadline. A crash gives only `errors`."""
    environment = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    environment.pop("JAX_BACKEND_TARGET", None)  # newer JAX would call that address, which no run of ours does
    if host.devices[0].backend != "tpu":  # without these, an installed libtpu asks a metadata server for minutes
        environment |= {"TPU_SKIP_MDS_QUERY": "1", "TPU_LOAD_LIBRARY": "0"}
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    child = subprocess.Popen([sys.executable, "-P", *arguments], env=environment, text=True, errors="replace", **pipes)
    try:
        output, noise = child.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        child.kill()  # and no waiting: a process stuck in a driver may never end
    if output.endswith("}\n"):
        return json.loads(output.splitlines()[-1])
    ending = signal.strsignal(-child.returncode) if child.returncode < 0 else f"exit status {child.returncode}"
    first_lines = noise.strip().splitlines()[:2]
    return {"errors": [" ".join([f"{ending}:", *first_lines])]}

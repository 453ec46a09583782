"""A TPU's chips, their device nodes, and the variables that choose among them."""

import os
import shlex

from launcher.devices.device import summarize
from launcher.devices.host import Host
from launcher.devices.sysroot import system_path
from launcher.doctor.result import Result
from launcher.util.sizes import format_bytes


def check(host: Host) -> Result | None:
    tpus = host.tpus
    if not tpus.chips:
        return None
    if name := tpus.bad_setting:
        summary = f"{name}={shlex.quote(os.environ[name])} does not fit the {len(tpus.chips)} TPU chips here"
        return Result("fail", f"{summary}: a process takes 1, 2, 4 or 8 of them", f"unset {name}")
    nodes = [chip.node for chip in tpus.visible]
    absent = [node or "a /dev/vfio node" for node in nodes if node is None or not system_path(node).exists()]
    if absent:
        return Result(
            "fail",
            f"{summarize(tpus.devices)} on the bus, but without {', '.join(dict.fromkeys(absent))}",
            "# in a container: start it with --privileged. On a VM: the TPU driver is not loaded, so restart it",
        )
    closed = [node for node in nodes if node and not os.access(system_path(node), os.R_OK | os.W_OK)]
    if closed:
        return Result("fail", f"you may not open {', '.join(closed)}", f"sudo chmod a+rw {shlex.join(closed)}")
    return Result(
        "ok",
        f"{summarize(tpus.devices)}, {format_bytes(tpus.devices[0].memory_bytes)} each, "
        f"on {len(tpus.visible)} of {len(tpus.chips)} chips",
    )

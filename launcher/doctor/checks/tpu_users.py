"""Other processes that have a TPU's chips open."""

import shlex

from launcher.devices.host import Host
from launcher.devices.tpu_lock import runtime_takes_lock
from launcher.doctor.fixes import IF_YOURS
from launcher.doctor.result import Result


def check(host: Host) -> Result | None:
    # Chips can be open with the lock free: some settings skip it, and containers have a /tmp each.
    if not host.tpus.visible:
        return None
    users = host.tpu_users
    named_already = host.tpu_lock.pid if runtime_takes_lock() else None  # by the check tpu-lock
    if others := [user for user in users.processes if user.pid != named_already]:
        summary = "\n".join(f"the TPU's chips are open in {user}" for user in others)
        fix = "; ".join(user.end_command for user in others) + IF_YOURS
        return Result("fail", summary, fix, busy=True)
    if named_already:
        return None
    if users.all_seen:
        return Result("ok", "no other process has the chips open")
    nodes = shlex.join(chip.node for chip in host.tpus.visible if chip.node)
    summary = "unknown whether the chips are open: other users' processes are hidden from you"
    return Result("warn", summary, f"sudo lsof -w {nodes}")

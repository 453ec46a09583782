"""Whether libtpu can write its log folder, which another user may have left."""

import os
import shlex

from launcher.devices.host import Host
from launcher.devices.processes import user_name
from launcher.devices.sysroot import system_path
from launcher.doctor.result import Result


def check(host: Host) -> Result | None:
    logs = system_path("/tmp/tpu_logs")
    if logs.exists() and not os.access(logs, os.W_OK | os.X_OK):
        summary = f"{logs} belongs to {user_name(logs.stat().st_uid)}: libtpu will repeat 'Could not open the log file'"
        return Result("warn", summary, f"sudo chmod 1777 {shlex.quote(str(logs))}")
    return Result("ok", f"libtpu can write {logs}") if host.tpus.chips else None

"""Who holds libtpu's lock file."""

import os
import shlex
import sys
from dataclasses import replace

from launcher.devices.host import Host
from launcher.devices.processes import describe_process, user_name
from launcher.devices.tpu_lock import lock_path, runtime_takes_lock
from launcher.doctor.fixes import IF_YOURS
from launcher.doctor.result import Result, Status


def check(host: Host) -> Result:
    lock = host.tpu_lock
    is_needed = bool(host.tpus.chips) and runtime_takes_lock()
    result = _judge_lock(host, blocking="fail" if is_needed else "warn")
    return replace(result, facts={"state": lock.state, "pid": lock.pid})


def _judge_lock(host: Host, blocking: Status) -> Result:
    """The result for the lock's state. `blocking` is the status of a state in which libtpu cannot take it."""
    lock = host.tpu_lock
    path = lock_path()
    remove = f"{shlex.quote(sys.executable)} -m launcher doctor --fix tpu-lock"
    owner = "" if lock.owner is None else f" of user {user_name(lock.owner)}"
    match lock.state:
        case "free":
            return Result("ok", "no process holds the TPU lock")
        case "held" if lock.pid == os.getpid():
            return Result("ok", "this process holds the TPU lock")
        case "held" if lock.pid is None:
            summary = f"the TPU is held by a process in another container\nDo not delete {path}: the chips are in use."
            return Result(blocking, summary, "sudo lslocks | grep libtpu  # on the host, to name it", busy=True)
        case "held":
            holder = describe_process(lock.pid or 0)
            summary = f"the TPU is held by {holder}\nDo not delete {path}: the chips are in use."
            return Result(blocking, summary, holder.end_command + IF_YOURS, busy=True)
        case "stale":
            summary = (
                f"{path} is a leftover that nothing holds\nIt is harmless to you, but blocks the machine's other users."
            )
            return Result("warn", summary, remove)
        case "unwritable":
            return Result(blocking, f"{path} is a leftover{owner}, and libtpu cannot open it", f"sudo {remove}")
        case "unknown":
            summary = f"cannot tell whether the TPU is held: neither {path}{owner} nor /proc/locks can be read"
            return Result(blocking, summary, f"sudo {remove}  # names the holder, or removes a leftover")

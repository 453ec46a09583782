"""Checks of a TPU: its chips, its runtime, and who holds them."""

import os
import shlex
import sys
from dataclasses import replace

from packaging.version import Version

from launcher.devices.device import summarize
from launcher.devices.host import Host
from launcher.devices.packages import installed, requirement_of
from launcher.devices.processes import describe_process, user_name
from launcher.devices.sysroot import read, system_path
from launcher.devices.tpu_lock import lock_path, runtime_takes_lock
from launcher.doctor.result import IF_YOURS, Result, Status
from launcher.doctor.software import install_jax
from launcher.util.commands import pip
from launcher.util.sizes import format_bytes

_HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage/enabled"


def check_tpu(host: Host) -> Result | None:
    tpus = host.tpus
    if not tpus.chips:
        return None
    if name := tpus.bad_setting:
        summary = f"{name}={shlex.quote(os.environ[name])} does not fit the {len(tpus.chips)} TPU chips here"
        return Result("fail", summary, f"unset {name}")
    nodes = [chip.node for chip in tpus.visible]
    if absent := [node or "a /dev/vfio node" for node in nodes if node is None or not system_path(node).exists()]:
        return Result(
            "fail",
            f"{summarize(tpus.devices)} on the bus, but without {', '.join(dict.fromkeys(absent))}",
            "# in a container: start it with --privileged. On a VM: the TPU driver is not loaded, so restart it",
        )
    if closed := [node for node in nodes if node and not os.access(system_path(node), os.R_OK | os.W_OK)]:
        return Result("fail", f"you may not open {', '.join(closed)}", f"sudo chmod a+rw {shlex.join(closed)}")
    return Result(
        "ok",
        f"{summarize(tpus.devices)}, {format_bytes(tpus.devices[0].memory_bytes)} each, "
        f"on {len(tpus.visible)} of {len(tpus.chips)} chips",
    )


def check_tpu_lock(host: Host) -> Result:
    lock = host.tpu_lock
    result = _judge_lock(host, blocking="fail" if host.tpus.chips and runtime_takes_lock() else "warn")
    return replace(result, facts={"state": lock.state, "pid": lock.pid})


def _judge_lock(host: Host, blocking: Status) -> Result:
    lock, path = host.tpu_lock, lock_path()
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


def check_tpu_users(host: Host) -> Result | None:
    """Chips can be open with the lock free: some settings skip it, and containers have a /tmp each."""
    if not host.tpus.visible:
        return None
    lock, users = host.tpu_lock, host.tpu_users
    named_already = lock.pid if runtime_takes_lock() else None
    if others := [user for user in users.processes if user.pid != named_already]:
        summary = "\n".join(f"the TPU's chips are open in {user}" for user in others)
        return Result("fail", summary, "; ".join(user.end_command for user in others) + IF_YOURS, busy=True)
    if named_already:
        return None
    if users.all_seen:
        return Result("ok", "no other process has the chips open")
    nodes = shlex.join(chip.node for chip in host.tpus.visible if chip.node)
    summary = "unknown whether the chips are open: other users' processes are hidden from you"
    return Result("warn", summary, f"sudo lsof -w {nodes}")


def check_tpu_runtime(host: Host) -> Result | None:
    if not host.tpus.chips:
        return None
    if os.environ.get("TPU_LOAD_LIBRARY") == "0":
        return Result("fail", "TPU_LOAD_LIBRARY=0 forbids loading libtpu", "unset TPU_LOAD_LIBRARY")
    generation, jax = host.tpus.chips[0].generation, installed("jax") or "0"
    if Version(jax).release < generation.least_jax:
        return Result("fail", f"jax {jax} is older than the {generation.kind}", pip("install", "--upgrade", "jax[tpu]"))
    if own := os.environ.get("TPU_LIBRARY_PATH"):
        if not os.path.isfile(own):
            return Result("fail", f"TPU_LIBRARY_PATH names {own}, which does not exist", "unset TPU_LIBRARY_PATH")
        return Result("ok", f"libtpu is {own}, from TPU_LIBRARY_PATH")
    libtpu = installed("libtpu") or installed("libtpu-nightly")
    if libtpu is None:
        return Result("fail", "libtpu is not installed, so JAX would take the CPU", install_jax("tpu"))
    if libtpu not in (wanted := requirement_of("jax", "libtpu")):
        return Result("warn", f"jax {jax} was built for libtpu{wanted}, but {libtpu} is installed", install_jax("tpu"))
    return Result("ok", f"libtpu {libtpu}")


def check_tpu_logs(host: Host) -> Result | None:
    logs = system_path("/tmp/tpu_logs")
    if logs.exists() and not os.access(logs, os.W_OK | os.X_OK):
        summary = f"{logs} belongs to {user_name(logs.stat().st_uid)}: libtpu will repeat 'Could not open the log file'"
        return Result("warn", summary, f"sudo chmod 1777 {shlex.quote(str(logs))}")
    return Result("ok", f"libtpu can write {logs}") if host.tpus.chips else None


def check_tpu_huge_pages(host: Host) -> Result | None:
    setting = read(system_path(_HUGE_PAGES))
    if not (setting and any(chip.generation.uses_vfio for chip in host.tpus.chips)):
        return None
    if "[always]" in setting:
        return Result("ok", "transparent huge pages are on")
    return Result(
        "warn", "transparent huge pages are off, so the TPU starts slowly", f"echo always | sudo tee {_HUGE_PAGES}"
    )

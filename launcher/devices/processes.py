"""Who a process is, and which processes have a device open."""

import os
import pwd
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from launcher.devices.sysroot import read, system_path

_LONGEST_COMMAND = 200


@dataclass(frozen=True)
class Process:
    """What we know of a process. Only the pid is sure: /proc may hide the rest."""

    pid: int
    uid: int | None = None
    command: str = ""
    age_seconds: float | None = None
    stopped: bool = False
    orphaned: bool = False

    def __str__(self) -> str:
        facts = [
            f"user {user_name(self.uid)}" if self.uid is not None else "",
            f"started {_duration(self.age_seconds)} ago" if self.age_seconds is not None else "",
            "stopped, as by Ctrl-Z" if self.stopped else "",
            "orphaned" if self.orphaned else "",
        ]
        known = ", ".join(filter(None, facts))
        text = f"pid {self.pid}"
        if known:
            text += f" ({known})"
        if self.command:
            text += f": {self.command}"
        return text

    @property
    def end_command(self) -> str:
        """The command with which the user can end the process."""
        kill = "kill" if os.geteuid() in (0, self.uid) else "sudo kill"
        if self.stopped:  # it handles the signal only once it is continued
            return f"{kill} {self.pid} && {kill} -CONT {self.pid}"
        return f"{kill} {self.pid}"


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def describe_process(pid: int) -> Process:
    # The kernel reports a lock's holder by its pid here, which a mounted host's /proc need not list.
    proc = system_path("/proc") if system_path(f"/proc/{pid}").exists() else Path("/proc")
    folder = proc / str(pid)
    status = dict(re.findall(r"^(\w+):\s*(\S+)", read(folder / "status"), re.MULTILINE))
    return Process(
        pid,
        uid=int(status["Uid"]) if "Uid" in status else None,
        command=_command_line(folder) or status.get("Name", ""),
        age_seconds=_age_seconds(folder),
        stopped=status.get("State", "").lower() == "t",
        orphaned=status.get("PPid") == "1",
    )


def _command_line(folder: Path) -> str:
    """The command of the process with this folder in /proc, on one short line."""
    command = read(folder / "cmdline").strip("\0")
    if "\0" in command:
        command = shlex.join(command.split("\0"))
    command = " ".join(command.split())
    if len(command) > _LONGEST_COMMAND:
        return command[: _LONGEST_COMMAND - 3] + "..."
    return command


def _age_seconds(folder: Path) -> float | None:
    # The name in parentheses may hold anything. Field 22, the start time, is the 20th after it.
    fields = read(folder / "stat").rpartition(")")[2].split()
    uptime = read(folder.parent / "uptime").split()
    if len(fields) < 20 or not uptime:
        return None
    started = int(fields[19]) / os.sysconf("SC_CLK_TCK")
    return float(uptime[0]) - started


@dataclass(frozen=True)
class Openers:
    processes: tuple[Process, ...]
    all_seen: bool  # False if some processes are closed to us, so that none found proves nothing


def find_openers(nodes: Iterable[str]) -> Openers:
    """The other processes that have one of these device nodes open."""
    targets = {os.fsencode(path) for node in nodes for path in (node, os.path.realpath(system_path(node)))}
    proc = os.fsencode(system_path("/proc"))
    try:
        pids = [name for name in os.listdir(proc) if name.isdigit()]
    except OSError:
        return Openers((), all_seen=False)
    found = []
    all_seen = b"1" in pids  # a /proc mounted with hidepid omits other users' processes
    for pid in pids:
        try:
            if _has_open(b"%s/%s/fd" % (proc, pid), targets) and int(pid) != os.getpid():
                found.append(describe_process(int(pid)))
        except PermissionError:
            all_seen = False
        except OSError:  # it has ended
            pass
    return Openers(tuple(found), all_seen)


def _has_open(descriptors: bytes, targets: set[bytes]) -> bool:
    folder = os.open(descriptors, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in os.listdir(folder):
            try:
                if os.readlink(name.encode(), dir_fd=folder) in targets:
                    return True
            except FileNotFoundError:  # closed since the listing
                continue
        return False
    finally:
        os.close(folder)


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(0, seconds):.0f} s"

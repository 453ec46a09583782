"""libtpu's lock file. The runtime holds a POSIX lock on it for the life of its process; the file holds no pid."""

import contextlib
import errno
import fcntl
import os
import stat
import struct
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from launcher.devices.sysroot import read, system_path
from launcher.devices.tpu import chip_bounds_setting

LockState = Literal["free", "held", "stale", "unwritable", "unknown"]

_LINUX_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_NO_SURPRISES = os.O_NOFOLLOW | os.O_NONBLOCK  # anyone can put a link or a pipe in /tmp


@dataclass(frozen=True)
class TpuLock:
    state: LockState
    pid: int | None = None  # None also for a holder in another pid namespace
    owner: int | None = None  # of the file


def lock_path() -> Path:
    return system_path("/tmp/libtpu_lockfile")


def runtime_takes_lock() -> bool:
    bounds = chip_bounds_setting()
    return not (
        os.environ.get("TPU_LOAD_LIBRARY") == "1"
        or os.environ.get("ALLOW_MULTIPLE_LIBTPU_LOAD", "").lower() not in ("", "0", "false")
        or (bounds and os.environ[bounds] != "2,2,1")
    )


def inspect_lock() -> TpuLock:
    """The lock's state. Looking never takes the lock, and never drops it."""
    path = lock_path()
    try:
        status = path.lstat()
    except FileNotFoundError:
        return TpuLock("free")
    except OSError:
        return TpuLock("unknown")
    if not stat.S_ISREG(status.st_mode):
        return TpuLock("unknown", owner=status.st_uid)
    if _is_open_here(status):  # closing any descriptor of the file would drop this process's own lock
        return TpuLock("held", os.getpid(), status.st_uid)
    asked, pid = _ask_kernel(path)
    if pid is None:
        pid = _listed_holder(status)
    if pid is not None:
        return TpuLock("held", pid if pid > 0 else None, status.st_uid)
    if not asked and not os.access(system_path("/proc/locks"), os.R_OK):
        return TpuLock("unknown", owner=status.st_uid)
    return TpuLock("stale" if _runtime_can_open(path, status) else "unwritable", owner=status.st_uid)


def remove_leftover() -> bool:
    """Deletes a lock file that nothing holds, and returns whether it did.

    It holds the lock meanwhile: deleting a held file would let a second process at the chips.
    """
    if inspect_lock().state not in ("stale", "unwritable"):
        return False
    path = lock_path()
    try:
        with open(os.open(path, os.O_RDWR | _NO_SURPRISES), "rb") as file:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.lstat()):
                return False
            path.unlink()
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN, errno.EPERM, errno.ENOENT, errno.EROFS):
            return False
        raise
    return True


def _is_open_here(status: os.stat_result) -> bool:
    descriptors = os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else range(4096)
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(int(descriptor)), status):
                return True
    return False


def _ask_kernel(path: Path) -> tuple[bool, int | None]:
    """Whether the kernel could be asked, and the holder's pid. Unlike /proc/locks, it sees other containers."""
    if sys.platform != "linux":
        return False, None
    try:
        with open(os.open(path, os.O_RDONLY | _NO_SURPRISES), "rb") as file:
            answer = fcntl.fcntl(file, fcntl.F_GETLK, _LINUX_FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
    except OSError:
        return False, None
    kind, *_, pid = _LINUX_FLOCK.unpack(answer)
    return True, None if kind == fcntl.F_UNLCK else pid


def _listed_holder(status: os.stat_result) -> int | None:
    """The holder's pid in /proc/locks, which needs no access to the file, or None."""
    inode = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
    for line in read(system_path("/proc/locks")).splitlines():
        match line.split():  # a waiter's line has `->` as its second word
            case [_, "POSIX" | "OFDLCK", _, _, pid, locked, *_] if locked == inode:
                return int(pid)
    return None


def _runtime_can_open(path: Path, status: os.stat_result) -> bool:
    """Whether libtpu could open the lock file."""
    # It opens to create, which fs.protected_regular refuses even to root for another user's file in /tmp.
    folder = path.parent.stat()
    protected = (
        read(system_path("/proc/sys/fs/protected_regular")) not in ("", "0")
        and folder.st_mode & stat.S_ISVTX
        and status.st_uid not in (os.geteuid(), folder.st_uid)
    )
    return os.access(path, os.R_OK | os.W_OK) and not protected

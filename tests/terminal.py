"""A program on a real pseudo-terminal, typed at as a user does."""

import contextlib
import os
import pty
import select
import subprocess
import sys
import termios
import time

import psutil

from tests.command import environment

# Makes the terminal the program's own, so that Ctrl-C reaches it. A shell's background jobs would ignore that.
_TAKE_TERMINAL = """
import fcntl, os, signal, sys, termios
signal.signal(signal.SIGINT, signal.SIG_DFL)
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
os.execvp(sys.argv[1], sys.argv[1:])
"""


class Terminal:
    def __init__(self, descriptor, process):
        self._descriptor = descriptor
        self._unread = b""
        self.process = process

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def interrupt_editor(self):
        """Ctrl-C at the cue. Python's editor sees a signal that comes just before it waits only at the next key."""
        while psutil.Process(self.process.pid).status() == psutil.STATUS_RUNNING:
            time.sleep(0.005)
        self.type("\x03")

    def until(self, marker):
        """What is shown from the last marker up to this one, with plain newlines."""
        while marker.encode() not in self._unread:
            assert select.select([self._descriptor], [], [], 120)[0], self._unread
            try:
                self._unread += os.read(self._descriptor, 1 << 16)
            except OSError:
                raise AssertionError(f"it ended without {marker!r}: {self._unread}") from None
        shown, _, self._unread = self._unread.partition(marker.encode())
        return shown.decode().replace("\r\n", "\n")


@contextlib.contextmanager
def on_terminal(*command, columns=80, stdout=None, **settings):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, columns))
    process = subprocess.Popen(
        [sys.executable, "-S", "-c", _TAKE_TERMINAL, *map(str, command)],
        stdin=theirs,
        stdout=stdout or theirs,
        stderr=theirs,
        env=environment(TERM="xterm", INPUTRC=os.devnull, **settings),
        start_new_session=True,
    )
    os.close(theirs)
    with process:
        try:
            yield Terminal(ours, process)
        finally:
            process.kill()
            os.close(ours)

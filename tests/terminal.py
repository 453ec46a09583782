"""A program on a real pseudo-terminal, typed at as a user does."""

import contextlib
import fcntl
import os
import pty
import select
import signal
import subprocess
import termios

from tests.command import environment


class Terminal:
    def __init__(self, descriptor, process):
        self._descriptor = descriptor
        self._unread = b""
        self.process = process

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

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


def _take_terminal():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


@contextlib.contextmanager
def on_terminal(*command, columns=80, stdout=None, **settings):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, columns))
    process = subprocess.Popen(
        list(map(str, command)),
        stdin=theirs,
        stdout=stdout or theirs,
        stderr=theirs,
        env=environment(TERM="xterm", INPUTRC=os.devnull, **settings),
        start_new_session=True,
        preexec_fn=_take_terminal,  # noqa: PLW1509 - it takes no lock
    )
    os.close(theirs)
    with process:
        try:
            yield Terminal(ours, process)
        finally:
            process.kill()
            os.close(ours)

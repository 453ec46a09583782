"""Standard error: stages, progress and errors."""

import contextlib
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator

from launcher.errors import LaunchError, as_flag

log = logging.getLogger("launcher")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LINES = 10


def printable(text: str) -> str:
    """Text from a model or a file, with nothing left that a terminal would obey."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = {logging.WARNING: "note: ", logging.ERROR: "error: "}.get(record.levelno, "")
        if isinstance(record.args, tuple):  # errors name options as flags here
            record.args = tuple(arg.message(as_flag) if isinstance(arg, LaunchError) else arg for arg in record.args)
        print(label + printable(self.format(record)), file=sys.stderr, flush=True)


def start_logging() -> None:
    log.handlers = [_Handler()]
    log.propagate = False
    log.setLevel(logging.INFO)


def reserve_standard_output() -> None:
    """Keeps standard output for Python alone. Gloo announces each connection there, among the results."""
    sys.stdout = open(os.dup(1), "w", encoding="utf-8")  # noqa: SIM115 - it lasts as long as the process
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)


def be_verbose() -> None:
    log.setLevel(logging.DEBUG)


def report_error(message: str) -> None:
    """Logs an error's message. Call it while handling the error, whose traceback --verbose shows."""
    log.error("%s", message, exc_info=log.isEnabledFor(logging.DEBUG))


@contextlib.contextmanager
def progress(stage: str, *, bar: bool = True) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with the fraction done: a bar on a terminal, an occasional line in a log."""
    if bar and sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True, soft_wrap=True), transient=True, redirect_stdout=False) as display:
            task = display.add_task(stage, total=1)
            yield lambda done: display.update(task, completed=done)
        return
    last = time.monotonic()

    def report(done: float) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            log.info("%s: %d%%", stage, 100 * done)

    yield report

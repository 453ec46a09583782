"""Standard error: stages, progress and errors."""

import contextlib
import logging
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterator
from typing import TextIO

from launcher.cli.wrapping import wrap
from launcher.errors import LaunchError, as_flag

log = logging.getLogger("launcher")

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LABELS = {logging.WARNING: "note: ", logging.ERROR: "error: "}
_SECONDS_BETWEEN_LINES = 10


def printable(text: str) -> str:
    """Text from a model or a file, with nothing left that a terminal would obey."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class _Handler(logging.Handler):
    """Prints messages, and holds back those that would land inside a streamed text."""

    def __init__(self) -> None:
        super().__init__()
        self.meets_results = False  # whether results end up where the messages do
        self.is_inside_text = False
        self._held: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if isinstance(record.args, tuple):  # errors name options as flags here
            record.args = tuple(arg.message(as_flag) if isinstance(arg, LaunchError) else arg for arg in record.args)
        message = _LABELS.get(record.levelno, "") + printable(self.format(record))
        self._held.append(message if record.exc_info else _fitted(message))
        if not self.is_inside_text:
            self.print_held()

    def print_held(self) -> None:
        while self._held:
            sys.stderr.write(self._held.pop(0) + "\n")  # in one write, since a job's processes share the stream
            sys.stderr.flush()


_handler = _Handler()


def _fitted(message: str) -> str:
    """A message in lines as wide as the terminal, which would itself break them anywhere. A log gets whole lines."""
    width = os.get_terminal_size(sys.stderr.fileno()).columns if sys.stderr.isatty() else 0
    if not width:
        return message
    return "\n".join(part for line in message.split("\n") for part in wrap(line, width, "  "))


def start_logging() -> None:
    log.handlers = [_handler]
    log.propagate = False
    log.setLevel(logging.INFO)
    _handler.setLevel(logging.NOTSET)


def reserve_standard_output() -> None:
    """Keeps standard output for Python alone. Gloo announces each connection there, among the results."""
    sys.stdout = open(os.dup(1), "w", encoding="utf-8")  # noqa: SIM115 - it lasts as long as the process
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)


def be_verbose() -> None:
    log.setLevel(logging.DEBUG)


def be_quiet() -> None:
    """Drops progress and information. What changes a result is logged as a warning, and stays."""
    _handler.setLevel(logging.WARNING)


def is_quiet() -> bool:
    return _handler.level > logging.INFO


def report_error(message: str) -> None:
    """Logs an error's message. Call it while handling the error, whose traceback --verbose shows."""
    log.error("%s", message, exc_info=log.isEnabledFor(logging.DEBUG))


@contextlib.contextmanager
def clear_of(results: TextIO) -> Iterator[None]:
    """Keeps messages and progress out of the results that are written meanwhile, if both end up in one place."""
    _handler.meets_results = _meets_messages(results)
    has_echo = False
    try:
        yield
    except KeyboardInterrupt:
        has_echo = sys.stderr.isatty()  # which shows ^C
        raise
    finally:
        if _handler.is_inside_text or has_echo:
            print(file=sys.stderr)
        mark_text(is_finished=True)
        _handler.meets_results = False


def mark_text(*, is_finished: bool) -> None:
    """Says that a piece of a streamed text was just written. Messages wait for its last piece."""
    _handler.is_inside_text = _handler.meets_results and not is_finished
    if is_finished:
        _handler.print_held()


def _meets_messages(results: TextIO) -> bool:
    try:
        ours = os.fstat(sys.stderr.fileno())
        theirs = os.fstat(results.fileno())
    except OSError:  # a stream in memory
        return False
    may_be_shown = results.isatty() or stat.S_ISFIFO(theirs.st_mode)  # as by `| tee`
    return os.path.samestat(ours, theirs) or (sys.stderr.isatty() and may_be_shown)


@contextlib.contextmanager
def progress(stage: str, *, bar: bool = True) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with the fraction done: a bar on a terminal, an occasional line in a log."""
    if bar and sys.stderr.isatty() and not (is_quiet() or _handler.meets_results):
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True, soft_wrap=True), transient=True, redirect_stdout=False) as display:
            task = display.add_task(stage, total=1)
            yield lambda done: display.update(task, completed=done)
        return
    last = time.monotonic()

    def report(done: float) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES and not _handler.is_inside_text:
            last = time.monotonic()
            log.info("%s: %d%%", stage, 100 * done)

    yield report

"""Makes Ctrl-C land where it can be handled.

Inside an import, KeyboardInterrupt aborts a library that is setting itself up, or leaves it half made. Inside a
finaliser or the garbage collector's callback, which JAX has, Python drops it.
"""

import contextlib
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

INTERRUPTED = 130  # the exit status
_SECONDS_TO_RETRY = 0.01


class _Handler:
    def __init__(self) -> None:
        self.is_pending = False
        self.other_hook = sys.unraisablehook
        self._outer_imports = _count_imports(sys._getframe())  # the caller may itself be a module on its way in
        self._retry: threading.Timer | None = None

    def on_signal(self, _number: int, frame: FrameType | None) -> None:
        if _count_imports(frame) > self._outer_imports:
            self._postpone()
            return
        self.is_pending = False
        self.stop_retrying()
        raise KeyboardInterrupt

    def on_unraisable(self, dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt:
            self._postpone()
        else:
            self.other_hook(dropped)

    def stop_retrying(self) -> None:
        if self._retry:
            self._retry.cancel()

    def _postpone(self) -> None:
        self.is_pending = True
        self.stop_retrying()
        self._retry = threading.Timer(_SECONDS_TO_RETRY, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
        self._retry.start()


@contextlib.contextmanager
def orderly_interrupts() -> Iterator[None]:
    """Postpones Ctrl-C until it can be handled. A program that handles or ignores the signal itself keeps that."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    handler = _Handler()
    try:
        signal.signal(signal.SIGINT, handler.on_signal)
        sys.unraisablehook = handler.on_unraisable
        yield
    finally:
        handler.stop_retrying()
        sys.unraisablehook = handler.other_hook
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if handler.is_pending:
            raise KeyboardInterrupt


def _count_imports(frame: FrameType | None) -> int:
    if frame is None:
        return 0
    return sum(each.f_code.co_filename.startswith("<frozen importlib") for each, _ in traceback.walk_stack(frame))

"""Guards JAX against what a host program does to its process: threads, forks, and exiting."""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Iterator

from launcher.errors import LaunchError

_SECONDS_FOR_PYTHON_TO_END = 5


class Runtime:
    """Knows which process started JAX, and which threads are inside it."""

    def __init__(self) -> None:
        self._started_in: int | None = None  # a process id
        self._is_closing = False
        self._make_locks()
        os.register_at_fork(after_in_child=self._make_locks)

    def _make_locks(self) -> None:
        """Makes the locks anew, since a forked child has none of the threads that held them."""
        self._load_lock = threading.Lock()
        self._changed = threading.Condition()
        self._users = 0

    def mark_started(self) -> None:
        self._started_in = os.getpid()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Loads take turns: the first sets up JAX and the kernels, and each plans for the memory that is left."""
        self._refuse_forked_child()
        with self._load_lock:
            yield

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Python waits for this block before it exits. It would abort if it ended a thread inside XLA."""
        self._refuse_forked_child()
        with self._changed:
            may_enter = not self._is_closing or threading.current_thread() is threading.main_thread()
            self._users += may_enter
        if not may_enter:
            time.sleep(_SECONDS_FOR_PYTHON_TO_END)  # unwinding would free arrays, inside XLA again
            raise SystemExit
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def close_before_exit(self) -> None:
        """Exit handlers run last to first, so call this once JAX and the kernels have registered theirs."""
        atexit.unregister(self._close)
        atexit.register(self._close)

    def _close(self) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.wait_for(lambda: not self._users)

    def _refuse_forked_child(self) -> None:
        if self._started_in not in (None, os.getpid()):
            raise LaunchError(
                "this process was forked from one that had loaded a model, and JAX would hang in it. Start workers "
                'with multiprocessing.get_context("spawn") and load the model in each, or use threads.'
            )


RUNTIME = Runtime()

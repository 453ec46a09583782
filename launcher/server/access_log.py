"""One line for each request. It has nothing that the client wrote, so no prompt, key or control character."""

import logging
import select
import sys
from datetime import UTC, datetime

from aiohttp import hdrs, web

log = logging.getLogger(__name__)

HUNG_UP = 499  # nginx's status for a client that left before its response


class AccessLog:
    """Only one event loop's thread writes to it."""

    def __init__(self) -> None:
        self._dropped = 0

    def write(self, request: web.Request, route: str, status: int, seconds: float) -> None:
        if not log.isEnabledFor(logging.INFO):
            return
        if _would_block():  # a log that nobody reads must not stop the server
            self._dropped += 1
            return
        if self._dropped:
            log.warning("%d requests are missing from this log, which was not being read", self._dropped)
            self._dropped = 0
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        method = request.method if request.method in hdrs.METH_ALL else "other"
        log.info("%s %s %s %s %d %.3f s", now, request.remote or "-", method, route, status, seconds)


def _would_block() -> bool:
    try:
        _, writable, _ = select.select([], [sys.stderr], [], 0)
    except (OSError, ValueError, TypeError):  # it is no file
        return False
    return not writable

"""Accepts connections, and drops those that only hold the server's descriptors or memory."""

import asyncio
import contextlib
import resource
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from aiohttp import web

SECONDS_TO_READ = 30  # for a client that has stopped taking its response
_SECONDS_TO_READ_AT_THE_END = 3
_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_FOR_ROOM = 0.05
_SPARE_CONNECTIONS = 1024  # beside those whose completions fill the queue
_SPARE_DESCRIPTORS = 64  # for the server's own files
# The system would let this grow to megabytes, behind which a slow reader looks like one that has stopped.
_SEND_BUFFER_BYTES = 128 << 10


@dataclass
class _Connection:
    number: int = field(default_factory=count().__next__)  # never used again, unlike an address
    is_busy: bool = False  # whether it has completions under way
    used_at: float = field(default_factory=time.monotonic)
    unsent: int = 0  # bytes, at the last look
    moved_at: float = field(default_factory=time.monotonic)  # when that count last changed, or was 0


class Connections:
    """The open connections, kept within a limit."""

    def __init__(self, most_completions: int) -> None:
        self._open: dict[Any, _Connection] = {}  # by transport
        self._seconds_to_read: float = SECONDS_TO_READ
        self._most = most_completions + _SPARE_CONNECTIONS
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if descriptors != resource.RLIM_INFINITY:
            usable = max(descriptors - _SPARE_DESCRIPTORS, descriptors // 2)
            self._most = min(self._most, usable)

    async def accept(self, listener: socket.socket, server: web.Server) -> None:
        """Accepts connections until it is cancelled.

        asyncio's own loop has no limit, and logs a traceback for each connection that it cannot take.
        """
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError:  # out of descriptors after all, or the client has gone already
                await asyncio.sleep(_SECONDS_FOR_ROOM)
                continue
            try:
                await self._make_room()
                client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
                transport, _ = await loop.connect_accepted_socket(server, client)
            except OSError:
                client.close()
            else:
                self._open[transport] = _Connection()

    async def drop_stalled(self) -> None:
        """Drops clients that have stopped reading, until it is cancelled. That frees their completions."""
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            self._forget_closed()
            now = time.monotonic()
            for transport, connection in self._open.items():
                unsent = transport.get_write_buffer_size()
                if not unsent or unsent != connection.unsent:
                    connection.unsent = unsent
                    connection.moved_at = now
                elif now - connection.moved_at > self._seconds_to_read:
                    transport.abort()

    async def wait_until_closed(self, seconds: float) -> None:
        """Waits for the clients to finish, for so long at most."""
        deadline = time.monotonic() + seconds
        while True:
            await asyncio.sleep(0)  # a connection may be on its way in
            self._forget_closed()
            if not self._open or time.monotonic() > deadline:
                return
            await asyncio.sleep(_SECONDS_FOR_ROOM)

    def hurry(self) -> None:
        """Drops stalled clients sooner, since the server's end should wait only for those that are reading."""
        self._seconds_to_read = _SECONDS_TO_READ_AT_THE_END

    @contextlib.contextmanager
    def busy(self, request: web.Request) -> Iterator[int]:
        """Keeps the request's connection from being closed as idle, and gives its number."""
        connection = _Connection()
        if request.transport:  # or the client has gone already
            connection = self._open.setdefault(request.transport, connection)
        connection.is_busy = True
        try:
            yield connection.number
        finally:
            connection.is_busy = False
            connection.used_at = time.monotonic()

    async def _make_room(self) -> None:
        """Closes the connection that has been idle longest, or waits for one to be idle."""
        while self._is_full():
            idle = [transport for transport, connection in self._open.items() if not connection.is_busy]
            if idle:
                oldest = min(idle, key=lambda transport: self._open[transport].used_at)
                oldest.abort()
            await asyncio.sleep(0 if idle else _SECONDS_FOR_ROOM)

    def _is_full(self) -> bool:
        if len(self._open) >= self._most:
            self._forget_closed()
        return len(self._open) >= self._most

    def _forget_closed(self) -> None:
        """Forgets closed connections. One that is closing stays open until it has sent what it holds."""
        for transport in list(self._open):
            if transport.is_closing() and not transport.get_write_buffer_size():
                del self._open[transport]

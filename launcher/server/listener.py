"""Opens the server's socket, unless that would expose the model by accident."""

import ipaddress
import socket

from launcher.errors import InputError, brief
from launcher.server.access import Access

_BACKLOG = 1024  # a burst should be refused by us, with a reason, and not by the system


def listen(host: str, port: int, api_key: str | None, allows_anyone: bool) -> tuple[socket.socket, Access]:
    """The listening socket, and the rules for the requests that come through it."""
    if api_key is not None and not _fits_a_header(api_key):
        raise InputError("--api-key is empty, or has more than letters, digits and punctuation. Choose another.")
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        is_loopback = ipaddress.ip_address(address[0]).is_loopback
        if not (is_loopback or api_key or allows_anyone):
            raise InputError(
                f"--host {brief(host)} lets other machines use the model. Add --api-key KEY, or --allow-anyone."
            )
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        message = f"cannot listen on {brief(host)}, port {port}: {error}. Use another --host or --port."
        raise InputError(message) from None
    return listener, Access(api_key, is_loopback)


def _fits_a_header(key: str) -> bool:
    return bool(key) and all("!" <= character <= "~" for character in key)

"""Opens the server's socket, unless that would expose the model by accident."""

import ipaddress
import logging
import re
import socket
from collections.abc import Sequence

from launcher.errors import InputError, brief
from launcher.server.access import ANY_ORIGIN, Access, host_name

log = logging.getLogger(__name__)

_BACKLOG = 1024  # a burst should be refused by us, with a reason, and not by the system
_ANY_SITE = {ANY_ORIGIN, "null"}  # a sandboxed frame gives any page the origin null
_NAME = r"[a-z0-9._-]+|\[[0-9a-f:.]+\]"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def listen(
    host: str, port: int, api_key: str | None, allows_anyone: bool, origins: Sequence[str], hosts: Sequence[str]
) -> tuple[socket.socket, Access]:
    """The listening socket, and the rules for the requests that come through it."""
    if api_key is not None and not _fits_a_header(api_key):
        raise InputError("--api-key is empty, or has more than letters, digits and punctuation. Choose another.")
    allowed_origins = frozenset(map(_origin, origins))
    allowed_hosts = frozenset(map(_host, hosts))
    for origin in sorted(allowed_origins & _ANY_SITE):
        if not api_key:
            log.warning("with --allow-origin %s, any site that you visit can use the model. Add --api-key.", origin)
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
    return listener, Access(api_key, is_loopback, allowed_origins, allowed_hosts)


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _origin(text: str) -> str:
    """An origin as a browser writes it."""
    if text in _ANY_SITE:
        return text
    match = re.fullmatch(rf"([a-z][a-z0-9+.-]*)://({_NAME})(:[0-9]+)?/?", text.lower())
    if not match:
        raise InputError(
            f"--allow-origin is {brief(text)}, but it must be a site with no path, as in http://localhost:5173, or * "
            "for all, or null for a page that is a file."
        )
    scheme, name, port = match.groups("")
    return f"{scheme}://{name}" if port == _DEFAULT_PORTS.get(scheme) else f"{scheme}://{name}{port}"


def _host(text: str) -> str:
    if not re.fullmatch(rf"({_NAME})(:[0-9]+)?", text.lower()) or not host_name(text):
        raise InputError(f"--allow-host is {brief(text)}, but it must be one name, as in models.example.org.")
    return host_name(text)


def _fits_a_header(key: str) -> bool:
    return bool(key) and all("!" <= character <= "~" for character in key)

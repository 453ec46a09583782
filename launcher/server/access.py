"""Who may use the server, and the socket that it listens on."""

import hmac
import ipaddress
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiohttp import web

from launcher.errors import InputError, brief
from launcher.server.errors import APIError

_BACKLOG = 1024  # a burst should be refused by us, with a reason, and not by the system


@dataclass(frozen=True)
class Access:
    api_key: str | None
    is_loopback: bool

    def check(self, request: web.Request, *, needs_key: bool) -> None:
        host, origin = request.headers.get("Host", "localhost"), request.headers.get("Origin")
        # A page can point its own name at 127.0.0.1, and can send a POST to any address.
        if self.is_loopback and not _names_loopback(host):
            raise APIError(403, f"the Host header is {brief(host)}. Call this server localhost or 127.0.0.1.")
        if origin is not None and origin.partition("://")[2] != host:
            raise APIError(
                403, f"the request comes from a page of {brief(origin)}. Only this server's own may call it."
            )
        if needs_key and self.api_key:
            scheme, _, key = request.headers.get("Authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(ascii(key.strip()), ascii(self.api_key)):
                raise APIError(
                    401, "the API key is missing or wrong. Send it as a bearer token.", code="invalid_api_key"
                )


def _names_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int, api_key: str | None, allows_anyone: bool) -> tuple[socket.socket, Access]:
    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise InputError("--api-key is empty, or has more than letters, digits and punctuation. Choose another.")
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        is_loopback = ipaddress.ip_address(address[0]).is_loopback
        if not (is_loopback or api_key or allows_anyone):
            raise InputError(
                f"--host {brief(host)} lets other machines use the model. Add --api-key KEY, or --allow-anyone."
            )
        return socket.create_server(address, family=family, backlog=_BACKLOG), Access(api_key, is_loopback)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot listen on {brief(host)}, port {port}: {error}. Use another --host or --port."
        ) from None

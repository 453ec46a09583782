"""Who may use the server."""

import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiohttp import web

from launcher.errors import brief
from launcher.server.errors import APIError


@dataclass(frozen=True)
class Access:
    """The rules that each request must pass."""

    api_key: str | None
    is_loopback: bool  # whether the server listens on a loopback address

    def check(self, request: web.Request, *, needs_key: bool) -> None:
        host = request.headers.get("Host", "localhost")
        origin = request.headers.get("Origin")
        # A page can point its own name at 127.0.0.1, and can send a POST to any address.
        if self.is_loopback and not _names_loopback(host):
            raise APIError(403, f"the Host header is {brief(host)}. Call this server localhost or 127.0.0.1.")
        if origin is not None and origin.partition("://")[2] != host:
            message = f"the request comes from a page of {brief(origin)}. Only this server's own may call it."
            raise APIError(403, message)
        if needs_key and self.api_key and not _bears_key(request, self.api_key):
            raise APIError(401, "the API key is missing or wrong. Send it as a bearer token.", code="invalid_api_key")


def _bears_key(request: web.Request, api_key: str) -> bool:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    # compare_digest takes only ASCII text.
    return scheme.lower() == "bearer" and hmac.compare_digest(ascii(key.strip()), ascii(api_key))


def _names_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False

"""Who may use the server."""

import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from aiohttp import web

from launcher.errors import brief
from launcher.server.errors import APIError

ANY_ORIGIN = "*"
_SECONDS_TO_KEEP_A_PREFLIGHT = 600


@dataclass(frozen=True)
class Access:
    """The rules that each request must pass."""

    api_key: str | None
    is_loopback: bool  # whether the server listens on a loopback address
    origins: frozenset[str] = frozenset()  # of other sites whose pages may call it, as browsers write them
    hosts: frozenset[str] = frozenset()  # its names beside loopback's

    def check(self, request: web.Request, *, needs_key: bool) -> None:
        host = request.headers.get("Host", "localhost")
        origin = request.headers.get("Origin")
        # A page can point its own name at 127.0.0.1, and can send a POST to any address.
        if self.is_loopback and not self._is_own_name(host_name(host)):
            message = f"the Host header is {brief(host)}. Call this server localhost, or start it with --allow-host."
            raise APIError(403, message)
        if origin is not None and origin.partition("://")[2] != host and not self._allows(origin):
            message = f"the request comes from a page of {brief(origin)}. Start the server with --allow-origin for it."
            raise APIError(403, message)
        if needs_key and self.api_key and not _bears_key(request, self.api_key):
            raise APIError(401, "the API key is missing or wrong. Send it as a bearer token.", code="invalid_api_key")

    def cors_headers(self, request: web.Request) -> dict[str, str]:
        """The headers that let an allowed site's page read a response, or go on after a preflight."""
        headers = {"Vary": "Origin"} if self.origins else {}
        origin = request.headers.get("Origin")
        if origin is None or not self._allows(origin):
            return headers
        headers["Access-Control-Allow-Origin"] = ANY_ORIGIN if ANY_ORIGIN in self.origins else origin
        headers["Access-Control-Expose-Headers"] = "Retry-After"
        if is_preflight(request):
            asked = request.headers.get("Access-Control-Request-Headers", "")
            headers["Access-Control-Allow-Headers"] = asked if asked.isascii() and asked.isprintable() else ""
            headers["Access-Control-Allow-Methods"] = "GET, POST"
            headers["Access-Control-Allow-Private-Network"] = "true"
            headers["Access-Control-Max-Age"] = str(_SECONDS_TO_KEEP_A_PREFLIGHT)
        return headers

    def _allows(self, origin: str) -> bool:
        return origin in self.origins or ANY_ORIGIN in self.origins

    def _is_own_name(self, name: str) -> bool:
        if name == "localhost" or name in self.hosts:
            return True
        try:
            return ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False


def is_preflight(request: web.Request) -> bool:
    """Whether a browser is asking if its page may send a request. It sends no key with that."""
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def host_name(host: str) -> str:
    """The name in a Host header, in lower case and with no port, or the empty text."""
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _bears_key(request: web.Request, api_key: str) -> bool:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    # compare_digest takes only ASCII text.
    return scheme.lower() == "bearer" and hmac.compare_digest(ascii(key.strip()), ascii(api_key))

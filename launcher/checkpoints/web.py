"""fsspec's client for web servers, mended for signed addresses, proxies, long reads and refusals."""

import re
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem

from launcher.checkpoints.remote_errors import NoRanges, Refusal

_CONNECT_SECONDS = 30
_SILENT_SECONDS = 60
_MOST_ERROR_BYTES = 4096
_QUERY_CHARACTERS = "%/:?@!$&'()*+,;=[]"


def session_options() -> dict[str, Any]:
    """aiohttp's options. By default it ignores the proxy variables, and ends any request after 300 s."""
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS, sock_read=_SILENT_SECONDS)
    return {"trust_env": True, "timeout": timeout}


class WebFileSystem(HTTPFileSystem):  # type: ignore[misc]
    """The files of one server. Their addresses have no secrets: `signed` is added to each as it is sent."""

    cachable = False

    def __init__(self, signed: str, **options: Any) -> None:
        # A signature may cover the very spelling of an address, which aiohttp would normalise.
        own = session_options() | {"requote_redirect_url": False}
        options["client_kwargs"] = own | options.get("client_kwargs", {})
        super().__init__(**options)
        parts = urlsplit(signed)
        self.query = quote(parts.query, _QUERY_CHARACTERS)
        self._authority = parts.netloc

    def encode_url(self, url: str) -> yarl.URL:
        parts = urlsplit(url)
        origin = yarl.URL(f"{parts.scheme}://{self._authority}")
        path = quote(parts.path, _QUERY_CHARACTERS)
        query = f"?{self.query}" if self.query else ""
        return yarl.URL(f"{str(origin).rstrip('/')}{path}{query}", encoded=True)

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        """A file's size and version. Where HEAD fails, fsspec would ask for the whole file, and drop the cause."""
        if not self.query:  # a signature is for GET alone
            async with await self._request("HEAD", url, {}) as response:
                if response.status == 404:
                    raise FileNotFoundError(url)
                if response.ok and response.content_length is not None:
                    return _described(url, response, response.content_length)
        async with await self._request("GET", url, {"Range": "bytes=0-0"}) as response:
            if response.status == 416:  # it has no first byte
                return _described(url, response, 0)
            await _require_success(url, response)
            if response.status != 206:
                return _described(url, response, response.content_length)
            await response.read()  # so that the connection serves again
            total = response.headers.get("Content-Range", "").rpartition("/")[2]
            return _described(url, response, int(total) if total.isdecimal() else None)

    async def _cat_file(self, url: str, start: int, end: int, **_: Any) -> bytes:
        async with await self._request("GET", url, {"Range": f"bytes={start}-{end - 1}"}) as response:
            await _require_success(url, response)
            is_the_whole_file = start == 0 and response.content_length == end
            if response.status != 206 and not is_the_whole_file:
                raise NoRanges
            return await response.read()

    async def _request(self, method: str, url: str, headers: dict[str, str]) -> aiohttp.ClientResponse:
        session: aiohttp.ClientSession = await self.set_session()
        options = dict(self.kwargs)
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity", **headers}
        return await session.request(method, self.encode_url(url), **options)


def _described(url: str, response: aiohttp.ClientResponse, size: int | None) -> dict[str, Any]:
    marks = {name: response.headers.get(name) for name in ("ETag", "Last-Modified")}
    return {"name": url, "type": "file", "size": size, **marks}


async def _require_success(url: str, response: aiohttp.ClientResponse) -> None:
    if response.status == 404:
        raise FileNotFoundError(url)
    if response.ok:
        return
    # Buckets explain in XML. Its other elements repeat the signature.
    body = (await response.content.read(_MOST_ERROR_BYTES)).decode(errors="replace")
    reasons = re.findall(r"<(?:Code|Message)>([^<\n]{1,300})", body)
    raise Refusal(response.status, ": ".join([f"{response.status} {response.reason}", *reasons]))

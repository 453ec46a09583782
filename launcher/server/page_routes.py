"""Serves the files of the writing page."""

from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # no string can become markup
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # or a browser could mix the modules of two versions
}

_FOLDER = files("launcher.server") / "page"
_FILES = {f"/page/{file.name}": file for file in _FOLDER.iterdir() if PurePath(file.name).suffix in _CONTENT_TYPES}
_FILES["/"] = _FILES.pop("/page/index.html")

PAGE_PATHS = frozenset(_FILES)  # they tell nothing about the model, so they need no key


def page_routes() -> list[web.RouteDef]:
    return [web.get("/", _send_file), web.get("/page/{name}", _send_file)]


async def _send_file(request: web.Request) -> web.Response:
    file = _FILES.get(request.path)
    if file is None:
        raise web.HTTPNotFound
    content_type = _CONTENT_TYPES[PurePath(file.name).suffix]
    return web.Response(body=file.read_bytes(), content_type=content_type, charset="utf-8", headers=_HEADERS)

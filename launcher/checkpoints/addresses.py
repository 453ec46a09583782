"""Keeps the secrets of web addresses out of what is shown and stored: a signed query, and a name and password."""

import re
from urllib.parse import unquote

_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*", re.IGNORECASE)
_LOGIN = re.compile(r"(https?://)[^\s/?]*@", re.IGNORECASE)
_SHORTEST_SECRET = 12  # a shorter value, such as a version, may be part of any message


def without_secrets(text: str, query: str = "") -> str:
    """A text whose addresses have no query and no login. The values of `query` go wherever else they are quoted."""
    text = _QUERY.sub(r"\1", text)
    text = _LOGIN.sub(r"\1", text)
    for pair in query.split("&"):
        value = pair.split("=", 1)[-1]
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "...").replace(unquote(value), "...")
    return text

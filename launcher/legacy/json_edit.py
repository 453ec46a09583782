"""Changes a few keys of a JSON config, and leaves every other character as it was."""

import json
import re
from collections.abc import Mapping

_GAP = re.compile(r"\s*(?:[{:,]\s*)?")


def with_values(text: str, changes: Mapping[str, object]) -> str:
    """`text` holds one valid object that is not empty. Keys that it lacks are added at its end."""
    decoder, pieces, missing = json.JSONDecoder(), [], dict(changes)
    copied = end = 0

    def after_gap(position: int) -> int:
        gap = _GAP.match(text, position)
        return gap.end() if gap else position

    while text[after_gap(end)] != "}":
        indent = re.split(r"[{,]", text[end : after_gap(end)])[-1]
        key, end = decoder.raw_decode(text, after_gap(end))
        start = after_gap(end)
        _, end = decoder.raw_decode(text, start)
        if key in changes:
            pieces += [text[copied:start], json.dumps(changes[key])]
            copied = end
            missing.pop(key, None)
    added = (f",{indent}{json.dumps(key)}: {json.dumps(value)}" for key, value in missing.items())
    return "".join([*pieces, text[copied:end], *added, text[end:]])

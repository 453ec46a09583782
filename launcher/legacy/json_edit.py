"""Changes a few keys of a JSON config, and leaves every other character as it was."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

_GAP = re.compile(r"\s*(?:[{:,]\s*)?")  # what lies before a key or a value


@dataclass(frozen=True)
class _Member:
    """A key of the outermost object, and where its value lies in the text."""

    key: str
    start: int
    end: int
    indent: str  # the white space before the key


def with_values(text: str, changes: Mapping[str, object]) -> str:
    """The text of a valid, non-empty JSON object, with these values. Keys that it lacks are added at its end."""
    members = list(_members(text))
    pieces = []
    copied = 0
    for member in members:
        if member.key in changes:
            pieces.append(text[copied : member.start])
            pieces.append(json.dumps(changes[member.key]))
            copied = member.end
    last = members[-1]
    pieces.append(text[copied : last.end])
    present = {member.key for member in members}
    for key, value in changes.items():
        if key not in present:
            pieces.append(f",{last.indent}{json.dumps(key)}: {json.dumps(value)}")
    pieces.append(text[last.end :])
    return "".join(pieces)


def _members(text: str) -> Iterator[_Member]:
    decoder = json.JSONDecoder()
    end = 0
    while True:
        key_start = _after_gap(text, end)
        if text[key_start] == "}":
            return
        indent = re.split(r"[{,]", text[end:key_start])[-1]
        key, key_end = decoder.raw_decode(text, key_start)
        start = _after_gap(text, key_end)
        _, end = decoder.raw_decode(text, start)
        yield _Member(key, start, end, indent)


def _after_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position

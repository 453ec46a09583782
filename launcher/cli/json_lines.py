"""One line of JSON in and out, such that the values that we only copy come out as they went in."""

import contextlib
import json
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

MOST_LEVELS = 200
# JSON allows these bare, but terminals obey some, line splitters break at others, and surrogates have no UTF-8.
_UNSAFE_IN_A_LINE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class _ExactNumber:
    """A number that a float would change, such as 1e999 or a long decimal id."""

    text: str

    def __repr__(self) -> str:
        return self.text


def parse_line(line: str) -> Any:
    """The line's value. It raises RecursionError past MOST_LEVELS, and ValueError for what is not JSON."""
    value = json.loads(line, parse_float=_number)
    if line.count("[") + line.count("{") > MOST_LEVELS and _is_too_deep(value):
        raise RecursionError
    return value


def json_line(record: dict[str, Any], *, exact: bool = True) -> str:
    """The record as one line. Unless `exact`, every number goes through a float."""
    if exact:
        text = _encoded(record)
    else:
        text = json.dumps(record, ensure_ascii=False, default=lambda number: float(number.text))
    return _UNSAFE_IN_A_LINE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def _number(text: str) -> float | _ExactNumber:
    number = float(text)
    with contextlib.suppress(ArithmeticError):  # an exponent too large even for Decimal
        if repr(number) == text or Decimal(repr(number)) == Decimal(text):
            return number
    return _ExactNumber(text)


def _is_too_deep(value: Any) -> bool:
    level = [value]  # the lists and objects at one depth
    for _ in range(MOST_LEVELS):
        level = [child for parent in level for child in _nested_in(parent)]
    return bool(level)


def _nested_in(value: Any) -> list[Any]:
    """The lists and objects directly inside a value."""
    if not isinstance(value, dict | list):
        return []
    children = value.values() if isinstance(value, dict) else value
    return [child for child in children if isinstance(child, dict | list)]


def _encoded(value: Any) -> str:
    if isinstance(value, _ExactNumber):
        return value.text
    with contextlib.suppress(TypeError):  # which only an exact number inside it raises
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list):
        return "[" + ", ".join(map(_encoded, value)) + "]"
    return "{" + ", ".join(f"{_encoded(key)}: {_encoded(item)}" for key, item in value.items()) + "}"

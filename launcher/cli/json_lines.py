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
    """One that a float would change, such as 1e999 or a long decimal id."""

    text: str

    def __repr__(self) -> str:
        return self.text


def parse_line(line: str) -> Any:
    """Raises RecursionError past MOST_LEVELS, and ValueError for what is not JSON."""
    value = json.loads(line, parse_float=_number)
    if line.count("[") + line.count("{") > MOST_LEVELS and _is_too_deep(value):
        raise RecursionError
    return value


def json_line(record: dict[str, Any], *, exact: bool = True) -> str:
    """Unless `exact`, every number goes through a float."""
    text = _encoded(record) if exact else json.dumps(record, ensure_ascii=False, default=lambda each: float(each.text))
    return _UNSAFE_IN_A_LINE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def _number(text: str) -> float | _ExactNumber:
    number = float(text)
    with contextlib.suppress(ArithmeticError):  # an exponent too large even for Decimal
        if repr(number) == text or Decimal(repr(number)) == Decimal(text):
            return number
    return _ExactNumber(text)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_LEVELS):
        nests = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for nest in nests for item in nest if isinstance(item, dict | list)]
    return bool(level)


def _encoded(value: Any) -> str:
    if isinstance(value, _ExactNumber):
        return value.text
    with contextlib.suppress(TypeError):  # which only an exact number inside it raises
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list):
        return "[" + ", ".join(map(_encoded, value)) + "]"
    return "{" + ", ".join(f"{_encoded(key)}: {_encoded(item)}" for key, item in value.items()) + "}"

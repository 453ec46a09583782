"""Checks of the numbers that users give, as options and in the environment."""

import math
import os
import re
from numbers import Integral
from typing import Any

from launcher.errors import Given, InputError, brief


def require_number(option: str, value: Any, kind: type, least: float, most: float = math.inf) -> None:
    """Refuses a value that is not a finite number of this kind, `Integral` or `Real`, within the limits."""
    is_number: bool = isinstance(value, kind) and not isinstance(value, bool)
    if is_number and least <= value <= most and value != math.inf:
        return
    number = "a whole number" if kind is Integral else "a number"
    limits = f"of {least} or more" if most == math.inf else f"from {least} to {most:,}"
    raise InputError(Given(option, value), f", but it must be {number} {limits}.")


def seconds_setting(name: str, default: float) -> float:
    """The positive number of seconds in an environment variable, or the default if it is unset."""
    asked = os.environ.get(name)
    if not asked:
        return float(default)
    if not re.fullmatch(r"[0-9]{1,5}(\.[0-9]+)?", asked) or float(asked) == 0:
        raise InputError(f"{name} is {brief(asked)}. Set it to a positive number of seconds, or unset it.")
    return float(asked)

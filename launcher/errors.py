"""Errors that users are meant to read, each with its exit status."""

import errno
import reprlib
from collections.abc import Iterable
from difflib import get_close_matches


class LaunchError(Exception):
    """The run failed for a reason that its input did not show."""

    exit_status = 1


class InputError(LaunchError, ValueError):
    """An option, config, checkpoint or prompt breaks a rule."""

    exit_status = 2


class DeviceError(LaunchError):
    """The devices are unusable or too small."""

    exit_status = 3


class BusyError(DeviceError):
    """Another process has the devices, so waiting may help."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM)


def brief(value: object, limit: int = 80) -> str:
    """A user's value, quoted and cut to fit in a message."""
    bounded = reprlib.Repr()  # a whole repr of a deep nest would overflow the stack
    bounded.maxlist = bounded.maxtuple = bounded.maxdict = limit
    bounded.maxstring = bounded.maxlong = bounded.maxother = 3 * limit  # it cuts out the middle, past our own cut
    text = bounded.repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def suggest(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows 'unknown X': the likely choice, or all of them."""
    known = list(choices)
    close = get_close_matches(word[:100], known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Use one of: {', '.join(known)}."

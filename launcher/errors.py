"""Errors that users are meant to read, each with its exit status."""

import errno
import reprlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches


@dataclass(frozen=True)
class Option:
    """An option that a message mentions, by its Python name, and perhaps a value for it.

    Each interface has its own spelling: `--top-k 5` on the command line, and `top_k=5` in Python.
    """

    name: str
    value: object = ...  # the default stands for no value, since None is one


@dataclass(frozen=True)
class Given(Option):
    """An option with the value that the user gave it. It reads as "top_k is -1"."""


Part = str | Option  # of a message
Spelling = Callable[[Option], str]


def as_keyword(option: Option) -> str:
    """An option as Python's callers write it."""
    return option.name if option.value is ... else f"{option.name}={option.value!r}"


def as_flag(option: Option) -> str:
    """An option as it is typed on the command line."""
    flag = "--" + option.name.replace("_", "-")
    return flag if option.value is ... or option.value is True else f"{flag} {option.value}"


class LaunchError(Exception):
    """The run failed for a reason that its input did not show.

    Its message is a list of parts, text and options, so that each interface can name options in its own way.
    """

    exit_status = 1

    def __init__(self, *parts: Part) -> None:
        super().__init__(*parts)
        self.parts = parts

    def __str__(self) -> str:
        return self.message(as_keyword)

    def message(self, spelling: Spelling) -> str:
        return "".join(_spell(part, spelling) for part in self.parts)

    @property
    def option(self) -> str | None:
        """The Python name of the option at fault, which is the one that the message starts with."""
        subject = self._subject
        return subject.name if subject else None

    @property
    def value(self) -> object:
        """The value of the option at fault, or None."""
        subject = self._subject
        return subject.value if subject and subject.value is not ... else None

    @property
    def _subject(self) -> Option | None:
        return self.parts[0] if self.parts and isinstance(self.parts[0], Option) else None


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


def _spell(part: Part, spelling: Spelling) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Given):
        return f"{spelling(Option(part.name))} is {brief(part.value)}"
    return spelling(part)

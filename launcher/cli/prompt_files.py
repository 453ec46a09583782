"""Reads prompts from the command line and from files."""

import contextlib
import json
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from launcher.cli.console import log
from launcher.cli.json_lines import MOST_LEVELS, parse_line
from launcher.errors import InputError, brief
from launcher.tokenizer.input_processor import MOST_PROMPT_CHARACTERS

_MOST_LINE_CHARACTERS = 8 * MOST_PROMPT_CHARACTERS


@dataclass(frozen=True)
class RawPrompt:
    """A prompt as the user gave it, before it is checked."""

    origin: str  # where the user will find it
    prompt: object
    extras: dict[str, Any]  # its line's other keys


def read_prompts(texts: Sequence[str], text_file: Path | None, lines_file: Path | None) -> Iterator[RawPrompt]:
    for number, text in enumerate(texts, 1):
        yield RawPrompt(f"prompt {number}", text, {})
    if text_file is not None:
        # Editors end a file with a newline, which would have the model start a new paragraph.
        text = read_prompt_file(text_file).removesuffix("\n")
        unseen = _unseen_in(text)
        if unseen:
            log.warning("%s has %s. The model reads the text as it is", text_file, " and ".join(unseen))
        yield RawPrompt(str(text_file), text, {})
    if lines_file is not None:
        yield from _read_lines(lines_file)


def read_prompt_file(path: Path) -> str:
    with _opened(path, "--prompt", " It names a file; text goes in as an argument.") as file:
        text = _checked_text(file.read(MOST_PROMPT_CHARACTERS + 2), str(path))
    if not text.strip():  # what a failed export or pipe leaves
        raise InputError(f'--prompt {path} is empty. To start from nothing, give "" as an argument.')
    return text


def _unseen_in(text: str) -> list[str]:
    """The features of a text that change its continuation, but do not show in an editor."""
    found = {
        "blank lines or spaces at its end": text[-1].isspace(),
        "spaces at the end of a line": " \n" in text.rstrip(),
        "no-break spaces": "\xa0" in text,
        "accents apart from their letters (Unicode NFD)": not unicodedata.is_normalized("NFC", text),
    }
    return [kind for kind, is_there in found.items() if is_there]


def _read_lines(path: Path) -> Iterator[RawPrompt]:
    found = False
    with _opened(path, "--prompts") as file:
        lines = iter(partial(file.readline, _MOST_LINE_CHARACTERS), "")
        for number, line in enumerate(lines, 1):
            if len(line) == _MOST_LINE_CHARACTERS:
                raise InputError(f"{path} line {number} is over the limit of {_MOST_LINE_CHARACTERS:,} characters.")
            if line.strip():
                found = True
                yield _parse_line(line, f"{path} line {number}")
    if not found:
        raise InputError(f'{path} holds no prompts. Write one on each line, as {{"prompt": "text"}}.')


def _parse_line(line: str, origin: str) -> RawPrompt:
    rule = 'Each line must be one object, such as {"prompt": "text"} or {"prompt": [464, 3290]}.'
    _checked_text(line, origin)
    try:
        entry = parse_line(line)
    except RecursionError:
        raise InputError(
            f"{origin} is nested over {MOST_LEVELS} levels deep, which is the limit. Flatten it."
        ) from None
    except ValueError as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{origin} is not JSON ({cause}). {rule}") from None
    if not isinstance(entry, dict) or "prompt" not in entry:
        raise InputError(f"{origin} has no key 'prompt': {brief(line.strip())}. {rule}")
    return RawPrompt(origin, entry.pop("prompt"), entry)


def _checked_text(text: str, origin: str) -> str:
    if "\0" in text:  # UTF-16 without a mark decodes as UTF-8, into nonsense
        raise InputError(f"{origin} has zero bytes, so it is not UTF-8 text. If it is text, save it as UTF-8.")
    return text


@contextlib.contextmanager
def _opened(path: Path, option: str, hint: str = "") -> Iterator[TextIO]:
    is_stdin = str(path) == "-"
    try:
        source = sys.stdin.fileno() if is_stdin else path.expanduser()
        with open(source, encoding="utf-8-sig", closefd=not is_stdin) as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {option} {brief(str(path), 300)}: {error.strerror}.{hint}") from None
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}). If it is text, save it as UTF-8.") from None

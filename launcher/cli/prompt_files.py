"""Reads prompts from the command line, from files and from a pipe."""

import contextlib
import json
import re
import select
import sys
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from launcher.cli.console import log
from launcher.cli.json_lines import MOST_LEVELS, parse_line
from launcher.errors import InputError, brief
from launcher.tokenizer.input_processor import MOST_PROMPT_CHARACTERS

STANDARD_INPUT = Path("-")
NO_PROMPT = "there is no prompt. Give text, --prompts FILE or --prompt FILE, or pipe text in."

_MOST_LINE_CHARACTERS = 8 * MOST_PROMPT_CHARACTERS
_SECONDS_OF_SILENCE = 2
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
# A line that is JSON or once was. Prose such as "[WP] You wake up" and "{name} said" is not.
_LIKE_JSON = re.compile(
    r"""
      ^\s*\{\s* (?: ["'“”}] | \w+\s*: | $ )          # the start of an object
    | ^\s*\[\s* (?: [{\["] | [\d,\s]*\]?,?\s*$ )     # the start of a list
    | (?:pt|xt)"\s*:\s*["\[]                         # the end of one of our keys, where a line has lost its start
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class RawPrompt:
    """A prompt as the user gave it, before it is checked."""

    origin: str  # where the user will find it
    prompt: object
    extras: dict[str, Any]  # its line's other keys


@dataclass(frozen=True)
class _Line:
    origin: str
    text: str  # without its newline


def read_prompts(texts: Sequence[str], text_file: Path | None, lines_file: Path | None) -> Iterator[RawPrompt]:
    for number, text in enumerate(texts, 1):
        yield RawPrompt(f"prompt {number}", text, {})
    if text_file is not None:
        yield _whole_prompt(read_prompt_file(text_file), name_of(text_file))
    if lines_file is not None:
        yield from _read_lines(lines_file)


def read_piped_prompt() -> Iterator[RawPrompt]:
    """All of standard input as one prompt, for a run that names no other. It waits for input only once iterated."""
    text = _read_whole(STANDARD_INPUT)
    if not text.strip():  # as under cron, which gives /dev/null
        raise InputError(NO_PROMPT)
    first_line = text.lstrip().partition("\n")[0]
    if re.match(r'\{.*"(prompt|text)"\s*:', first_line):
        raise InputError(
            "standard input looks like JSON lines. Add `--prompts -` to read a prompt from each line, or "
            "`--prompt -` to take all of it as one."
        )
    yield _whole_prompt(text, name_of(STANDARD_INPUT))


def read_prompt_file(path: Path) -> str:
    text = _read_whole(path)
    if not text.strip():  # what a failed export or pipe leaves
        raise InputError(f'--prompt {path} is empty. To start from nothing, give "" as an argument.')
    return text


def read_in_pieces(path: Path, label: str) -> Iterator[str]:
    """A text file of any length, a piece at a time. `label` is what a message calls it."""
    with _opened(path, label) as file:
        while piece := file.read(1 << 16):
            yield _checked_text(piece, name_of(path))


def _read_whole(path: Path) -> str:
    with _opened(path, "--prompt", " It names a file; text goes in as an argument.") as file:
        return _checked_text(file.read(MOST_PROMPT_CHARACTERS + 2), name_of(path))


def _whole_prompt(text: str, origin: str) -> RawPrompt:
    # Editors end a file with a newline, which would have the model start a new paragraph.
    prompt = text.removesuffix("\n")
    _note_unseen(prompt, origin)
    return RawPrompt(origin, prompt, {})


def _note_unseen(text: str, origin: str) -> bool:
    """Notes a text's `unseen_features`. False if it has none."""
    unseen = unseen_features(text)
    note_features(unseen, origin)
    return bool(unseen)


def note_features(unseen: Collection[str], origin: str) -> None:
    if unseen:
        log.warning("%s has %s. The model reads the text as it is", origin, " and ".join(unseen))


def unseen_features(text: str) -> list[str]:
    """The features of a text that change what the model makes of it, but do not show in an editor."""
    features = {
        "blank lines or spaces at its end": text[-1:].isspace(),
        "spaces at the end of a line": " \n" in text.rstrip(),
        "no-break spaces": "\xa0" in text,
        "accents apart from their letters (Unicode NFD)": not unicodedata.is_normalized("NFC", text),
    }
    return [kind for kind, is_there in features.items() if is_there]


def _read_lines(path: Path) -> Iterator[RawPrompt]:
    """A prompt from each line that is not blank. The file's name or its first line says whether they are JSON."""
    name = name_of(path)
    suffix = path.suffix.lower()
    with _opened(path, "--prompts") as file:
        lines = _filled_lines(file, name)
        first = next(lines, None)
        if first is None:
            raise InputError(f'{name} holds no prompts. Write one on each line, as text or as {{"prompt": "text"}}.')
        if suffix in _JSON_SUFFIXES or _LIKE_JSON.search(first.text):
            yield from map(_json_prompt, chain([first], lines))
        elif suffix in _TABLE_SUFFIXES:  # its header, quotes and other columns would become prompts
            raise InputError(f"{name} is a table, which --prompts does not read. Save its prompts as .txt or .jsonl.")
        else:
            log.info("reading %s as plain text, one prompt a line", name)
            yield from _plain_prompts(chain([first], lines))


def _filled_lines(file: TextIO, name: str) -> Iterator[_Line]:
    lines = iter(partial(file.readline, _MOST_LINE_CHARACTERS), "")
    for number, line in enumerate(lines, 1):
        origin = f"{name} line {number}"
        if len(line) == _MOST_LINE_CHARACTERS:
            raise InputError(f"{origin} is over the limit of {_MOST_LINE_CHARACTERS:,} characters.")
        text = line.removeprefix("\ufeff").removesuffix("\n")  # files that were joined have a mark each
        if text.strip():
            yield _Line(origin, _checked_text(text, origin))


def _plain_prompts(lines: Iterable[_Line]) -> Iterator[RawPrompt]:
    has_noted = False  # one note serves a file
    for line in lines:
        if _LIKE_JSON.search(line.text):
            raise InputError(
                f"{line.origin} looks like JSON, but the file's first line does not. If it is JSON lines, mend or "
                'remove the lines before. If it is text, write each prompt as {"prompt": "text"}.'
            )
        has_noted = has_noted or _note_unseen(line.text, line.origin)
        yield RawPrompt(line.origin, line.text, {})


def _json_prompt(line: _Line) -> RawPrompt:
    try:
        entry = parse_line(line.text)
    except RecursionError:
        raise InputError(
            f"{line.origin} is nested over {MOST_LEVELS} levels deep, which is the limit. Flatten it."
        ) from None
    except ValueError as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{line.origin} is not JSON ({cause}). {_json_advice(line)}") from None
    for key in ("prompt", "text"):
        if isinstance(entry, dict) and key in entry:
            return RawPrompt(line.origin, entry.pop(key), entry)
    raise InputError(f"{line.origin} has no key 'prompt' or 'text': {brief(line.text.strip())}. {_json_advice(line)}")


def _json_advice(line: _Line) -> str:
    rule = 'Each line must be one object, such as {"prompt": "text"} or {"prompt": [464, 3290]}.'
    if re.match(r"\s*\[\s*(\{|$)", line.text):
        return f"{rule} This file is one list, which `jq -c '.[]' FILE` turns into lines."
    return rule


def _checked_text(text: str, origin: str) -> str:
    if "\0" in text:  # UTF-16 without a mark decodes as UTF-8, into nonsense
        raise InputError(f"{origin} has zero bytes, so it is not UTF-8 text. If it is text, save it as UTF-8.")
    return text


def name_of(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


@contextlib.contextmanager
def _opened(path: Path, option: str, hint: str = "") -> Iterator[TextIO]:
    is_stdin = path == STANDARD_INPUT
    try:
        source = _standard_input() if is_stdin else path.expanduser()
        with open(source, encoding="utf-8-sig", closefd=not is_stdin) as file:
            yield file
    except OSError as error:
        advice = "" if is_stdin else hint
        raise InputError(f"cannot read {option} {brief(str(path), 300)}: {error.strerror}.{advice}") from None
    except UnicodeError as error:
        raise InputError(f"{name_of(path)} is not UTF-8 text ({error}). If it is text, save it as UTF-8.") from None


def _standard_input() -> int:
    """Its descriptor. ssh, srun and some editors give a pipe that stays open and silent, which looks like a hang."""
    if sys.stdin is None:
        raise InputError("standard input is closed. Give text, --prompts FILE or --prompt FILE.")
    readable, _, _ = select.select([sys.stdin], [], [], _SECONDS_OF_SILENCE)
    if not readable:
        log.info("waiting for standard input, up to its end (Ctrl-D)")
    return sys.stdin.fileno()

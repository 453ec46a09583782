"""Breaks text into lines between words, never inside a word, an option or a path."""

import textwrap


def wrap(line: str, width: int, indent: str = "") -> list[str]:
    """The lines that one line becomes. `indent` starts each but the first."""
    return textwrap.wrap(line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False) or [""]

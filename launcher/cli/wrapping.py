"""Breaks text into lines between words, never inside something that a user would copy."""

import re
import textwrap

_WHOLE = re.compile(
    r"""
      (?<=fix:\ ).* | (?<=run:\ ).* | ^\ +\S*launch\ .*   # a command that ends its line
    | `[^`]*` | (?<!\w)'[^']*'(?!\w)                      # a quoted command or value
    | \[default:\ \S*\]                                   # in --help
    | \S*/\S* (?:\ [^\s/~.-]\S*/\S* | \ \w+\.[a-z]\w+)+   # a path with spaces, as far as one can be told from prose
    """,
    re.VERBOSE,
)
_GLUE = "\0"  # stands in for the spaces where a line must not break
_LONGEST_LINE = 4000  # the search for paths is quadratic


def wrap(line: str, width: int, indent: str = "") -> list[str]:
    """The lines that one line becomes. `indent` starts each but the first.

    What is wider than a line stays whole: a terminal's own breaks do not end up in a copy.
    """
    if len(line) <= width or len(line) > _LONGEST_LINE:
        return [line]
    glued = _WHOLE.sub(lambda match: match[0].replace(" ", _GLUE), line)
    lines = textwrap.wrap(glued, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return [each.replace(_GLUE, " ") for each in lines]

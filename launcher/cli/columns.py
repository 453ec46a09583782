"""Rows of a report whose last column may be too long for the terminal."""

from rich.console import Console
from rich.text import Text

from launcher.cli.wrapping import wrap

_NARROWEST = 30


def hanging(console: Console, row: Text, column: int) -> Text:
    """A row that, on a terminal, is broken between words and goes on in its last column."""
    if not console.is_terminal or len(row) <= console.width:
        return row
    lines = []
    end = column
    for line in wrap(row.plain[column:].expandtabs(1), max(console.width - column, _NARROWEST)):
        start = max(end, row.plain.find(line, end))  # slices of the row keep their colours
        end = start + len(line)
        lines.append(row[start:end])
    return row[:column] + Text("\n" + " " * column).join(lines)

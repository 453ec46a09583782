"""The text of --help: options in their groups, then examples.

Typer's own boxes cut names short on a narrow terminal, and its plain form has no groups.
"""

import re
import shutil
from collections.abc import Iterator
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from launcher.cli.wrapping import wrap

_WIDEST = 100
_NARROWEST_TABLE = 70  # below this, each description goes under its name
_LONGEST_NAME = 27  # that has its description beside it
_INDENT = "  "

Row = tuple[str, str]  # a name and its description


class Command(TyperCommand):
    """A command whose epilog is its examples, one on each line."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        return ["[OPTIONS]", *map(_argument_name, arguments)]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        formatter.write(_help_text(self, ctx, {}))


class Group(TyperGroup):
    """`launch` itself, whose help lists the commands."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        commands = [(name, (command.help or "").partition("\n")[0]) for name, command in self.commands.items()]
        formatter.write(_help_text(self, ctx, {"Commands": commands}))


def _help_text(command: Command | Group, context: Any, first_groups: dict[str, list[Row]]) -> str:
    width = min(shutil.get_terminal_size().columns, _WIDEST)
    usage = " ".join(["Usage:", context.command_path, *command.collect_usage_pieces(context)])
    sections = [wrap(usage, width, _INDENT)]
    for paragraph in (command.help or "").split("\n\n"):
        sections.append(wrap(paragraph.replace("\n", " "), width))
    groups = first_groups | _parameter_groups(command, context)
    names = [name for rows in groups.values() for name, _ in rows]
    name_width = max(len(name) for name in names if len(name) <= _LONGEST_NAME)
    for title, rows in groups.items():
        lines = [line for row in rows for line in _row_lines(row, name_width, width)]
        sections.append([_heading(title), *lines])
    if command.epilog:  # never wrapped, so that an example can be copied whole
        sections.append([_heading("Examples"), *(_INDENT + line for line in command.epilog.splitlines())])
    return "\n\n".join("\n".join(lines) for lines in sections)


def _parameter_groups(command: Command | Group, context: Any) -> dict[str, list[Row]]:
    """Each group's rows: the arguments, the named groups in the order of their first options, and the rest."""
    groups: dict[str, list[Row]] = {"Arguments": []}
    others = []
    for parameter in command.get_params(context):
        record = parameter.get_help_record(context)
        if record is None:
            continue
        name, description = record
        title = getattr(parameter, "rich_help_panel", None)
        if parameter.param_type_name == "argument":
            groups["Arguments"].append((_argument_name(parameter), description))
            continue
        row = (re.sub("[<>]", "", name), description)  # choices read as text|jsonl
        if title:
            groups.setdefault(title, []).append(row)
        else:
            others.append(row)
    groups["Options"] = others
    return {title: rows for title, rows in groups.items() if rows}


def _argument_name(argument: Any) -> str:
    """An argument as in [TEXT]..., which typer's versions each spell in their own way."""
    name = str(argument.metavar or argument.name).strip("[].").upper()
    if not argument.required:
        name = f"[{name}]"
    return name if argument.nargs == 1 else f"{name}..."


def _row_lines(row: Row, name_width: int, width: int) -> Iterator[str]:
    name, description = row
    is_table = width >= _NARROWEST_TABLE
    margin = _INDENT + " " * name_width + _INDENT if is_table else 3 * _INDENT
    lines = wrap(" ".join(description.split()), width - len(margin))
    if is_table and len(name) <= name_width:
        yield f"{_INDENT}{name:<{name_width}}{_INDENT}{lines.pop(0)}".rstrip()
    else:
        yield _INDENT + name
    for line in lines:
        yield margin + line


def _heading(title: str) -> str:
    return typer.style(f"{title}:", bold=True)

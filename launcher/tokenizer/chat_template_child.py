"""Renders a chat template with the settings, filters and functions that transformers gives it, for `run_limited`."""

import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_LONGEST_REASON = 300


class _Refusal(Exception):
    """The template has found fault with the messages."""


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only gives its body a scope."""

    tags = {"generation"}  # noqa: RUF012 - jinja2's attribute

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """Each conversation's text, cut just past `most_characters`; or else the template's `refusal` or `failure`."""
    try:
        template = _environment(datetime.now()).from_string(request["source"])
        variables = request["variables"]
        most = request["most_characters"]
        return {"texts": [_render(template, {**variables, "messages": each}, most) for each in request["chats"]]}
    except MemoryError:
        raise
    except _Refusal as error:
        return {"refusal": str(error)[:_LONGEST_REASON]}
    except Exception as error:
        return {"failure": f"{type(error).__name__}: {error}"[:_LONGEST_REASON]}


def _environment(now: datetime) -> ImmutableSandboxedEnvironment:
    extensions = [loopcontrols, _GenerationBlocks]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: now.strftime(pattern)  # noqa: PLW0108 - it hides `now`
    return environment


def _render(template: Template, variables: dict[str, Any], most_characters: int) -> str:
    pieces = []
    length = 0
    for piece in template.generate(variables):
        pieces.append(piece[: most_characters + 1 - length])
        length += len(pieces[-1])
        if length > most_characters:
            break
    return "".join(pieces)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Plain JSON. jinja2's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: object) -> NoReturn:
    raise _Refusal(message)

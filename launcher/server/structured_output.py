"""The ways in which clients ask for a schema or a regular expression. Each reader gives `json_schema` or `regex`."""

import json
import re
from collections.abc import Callable
from typing import Any

from launcher.errors import brief
from launcher.server.errors import APIError
from launcher.server.json_bodies import without_nulls

_ANY_OBJECT = {"type": "object"}
_REGEX_SYNTAX = re.compile(r"[\\.+*?()|\[\]{}^$]")  # re.escape also marks spaces, which is Python's dialect


def _response_format(value: Any, parameter: str) -> dict[str, Any]:
    """OpenAI's. llama.cpp's clients put a schema beside the type json_object."""
    given = without_nulls(value) if isinstance(value, dict) else {}
    kind = given.pop("type", None)
    if kind == "text" and not given:
        return {}
    if kind == "json_object" and given.keys() <= {"schema"}:
        return {"json_schema": given.get("schema", _ANY_OBJECT)}
    if kind == "json_schema" and given.keys() == {"json_schema"}:
        described = given["json_schema"]
        if isinstance(described, dict) and described.get("schema") is not None:
            return {"json_schema": described["schema"]}
    forms = '{"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": {...}}}'
    raise _refusal(value, parameter, forms)


def _structured_outputs(value: Any, parameter: str) -> dict[str, Any]:
    """vLLM's."""
    given = without_nulls(value) if isinstance(value, dict) else None
    if given == {}:
        return {}
    if given == {"json_object": True}:
        return {"json_schema": _ANY_OBJECT}
    if given and len(given) == 1:
        if "json" in given:
            return _schema(given["json"], parameter)
        if "choice" in given:
            return _choice(given["choice"], parameter)
        if "regex" in given:
            return given
    raise _refusal(value, parameter, "an object with one of json, json_object, regex and choice")


def _schema(value: Any, parameter: str) -> dict[str, Any]:
    """A schema, or its JSON text."""
    try:
        schema = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise _refusal(value, parameter, "a JSON schema")
    return {"json_schema": schema}


def _choice(value: Any, parameter: str) -> dict[str, Any]:
    if not (isinstance(value, list) and value and all(isinstance(text, str) for text in value)):
        raise _refusal(value, parameter, "a list of texts")
    return {"regex": "|".join(_REGEX_SYNTAX.sub(r"\\\g<0>", text) for text in value)}


def _refusal(value: Any, parameter: str, form: str) -> APIError:
    return APIError(400, f"{parameter} is {brief(value)}, but it must be {form}.", parameter)


GRAMMAR_READERS: dict[str, Callable[[Any, str], dict[str, Any]]] = {
    "response_format": _response_format,
    "structured_outputs": _structured_outputs,
    "guided_json": _schema,
    "guided_choice": _choice,
}

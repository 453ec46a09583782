"""Reads a request's JSON into a pydantic model, with errors in the client's own terms."""

import json
from collections.abc import Mapping
from itertools import islice
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from launcher.errors import brief, suggest
from launcher.server.errors import APIError

# A field's description is the rule that a client is told when its value is refused.
Integer = Annotated[int | None, Field(description="it must be a whole number")]
Number = Annotated[int | float | None, Field(description="it must be a number")]
Text = Annotated[str | None, Field(description="it must be text")]
Switch = Annotated[bool, Field(description="it must be true or false")]


class StrictBody(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)


Body = TypeVar("Body", bound=StrictBody)


def parse_body(kind: type[Body], content: bytes) -> Body:
    return validated(kind, json_object(content), {})


def json_object(content: bytes) -> dict[str, Any]:
    """The body's keys and values, without the nulls, which stand for defaults."""
    try:
        parsed = json.loads(content)  # pydantic's own parser refuses lone surrogates and nests less deep
    except (ValueError, RecursionError) as error:
        raise APIError(400, f"the body is not valid JSON: {error}.") from None
    if not isinstance(parsed, dict):
        raise APIError(400, f"the body is {brief(parsed)}, but it must be a JSON object.")
    return without_nulls(parsed)


def without_nulls(given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if value is not None}


def validated(kind: type[Body], given: dict[str, Any], spellings: Mapping[str, str]) -> Body:
    """The body. `spellings` has the client's name for each field that it called otherwise."""
    known = kind.model_fields
    for name in islice(given, len(known) + 1):
        if name not in known:
            name_given = spellings.get(name, name)
            message = f"unknown parameter {brief(name_given)}. {suggest(name, known)}"
            raise APIError(400, message, name_given[:80], "unknown_parameter")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        field = str(error.errors()[0]["loc"][0])
        name = spellings.get(field, field)
        found = f"is {brief(given[field])}, but" if field in given else "is missing, and"
        raise APIError(400, f"{name} {found} {known[field].description}.", name) from None

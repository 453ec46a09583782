"""Reads a JSON or YAML file that holds one mapping."""

import json
from typing import Any

import yaml

from launcher.config.binary import is_binary, unread_model
from launcher.errors import InputError, Option, Part, brief

CONFIG_SUFFIXES = (".json", ".yaml", ".yml")
MOST_CONFIG_BYTES = 1 << 20


class RepeatedKey(InputError):
    """A YAML file gives a key twice."""


def read_mapping(path: Any, most_bytes: int, *, last_key_wins: bool = False) -> dict[str, Any]:
    """The keys and values of a JSON or YAML file."""
    loader = _AliasRefusingLoader if last_key_wins else _StrictLoader
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
        _require_text(content, most_bytes)
        is_json = path.suffix.lower() == ".json"
        values = json.loads(content) if is_json else yaml.load(content, loader)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    except RecursionError:
        raise InputError(f"cannot read {path}: its values are nested too deeply.") from None
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        pasted = " It has no-break spaces: type plain ones." if "\xa0".encode() in content else ""
        kind = RepeatedKey if isinstance(error, _RepeatedKeyError) else InputError
        raise kind(f"{path}{line} is not valid YAML: {error.problem}.{pasted}") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path} line {error.lineno} is not valid JSON: {error.msg.lower()} at column {error.colno}. "
            "JSON allows no comments and no comma after the last value."
        ) from None
    except (UnicodeError, yaml.reader.ReaderError):
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except InputError as error:
        raise InputError(f"cannot read {path}: ", *error.parts) from None
    except ValueError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold keys and their values, but it holds {brief(values)}.")
    return values


def _require_text(content: bytes, most_bytes: int) -> None:
    if kind := unread_model(content):
        raise InputError(f"it is {kind}")
    binary = is_binary(content)
    doubt: list[Part] = ["Is it the right file?"]
    if binary:
        doubt += [" Weights go in ", Option("checkpoint"), "."]
    if len(content) > most_bytes:
        raise InputError(f"it is over the limit of {most_bytes:,} bytes. ", *doubt)
    if binary:
        raise InputError("it is a binary file, not text. ", *doubt)
    if not content.strip():
        raise InputError("it is empty.")


class _RepeatedKeyError(yaml.MarkedYAMLError):
    pass


class _AliasRefusingLoader(yaml.SafeLoader):
    """Refuses aliases, which can expand without bound."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.MarkedYAMLError(problem="write this alias out in full", problem_mark=self.get_mark())
        return super().compose_node(parent, index)


class _StrictLoader(_AliasRefusingLoader):
    """Also refuses repeated keys, of which YAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise _RepeatedKeyError(problem=f"{brief(key.value)} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

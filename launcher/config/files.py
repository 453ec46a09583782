"""Reads a config file and tells its dialect."""

import json
from pathlib import Path
from typing import Any

import yaml

from launcher.config.binary import is_binary, unread_model
from launcher.config.fields import Config, Fields
from launcher.config.gpt_neo import is_gpt_neo, read_gpt_neo
from launcher.config.huggingface import is_huggingface, read_huggingface
from launcher.config.mesh_transformer_jax import is_mesh_transformer_jax, read_mesh_transformer_jax
from launcher.config.native import read_native
from launcher.config.openai import is_openai, read_openai
from launcher.errors import InputError, brief
from launcher.spec import UnevenHeads

BUNDLED = Path(__file__).with_name("bundled")
MOST_CONFIG_BYTES = 1 << 20
_DIALECTS = (
    (is_huggingface, read_huggingface),
    (is_gpt_neo, read_gpt_neo),
    (is_mesh_transformer_jax, read_mesh_transformer_jax),
    (is_openai, read_openai),
)


class UnknownDialect(InputError):
    """Some other program's config."""


def bundled_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob("*.yaml"))}


def read_config(path: Any) -> Config:
    fields = Fields(read_mapping(path, MOST_CONFIG_BYTES))
    try:
        for recognises, read in () if "family" in fields.values else _DIALECTS:
            if recognises(fields):
                return read(path, fields)
        if "family" in fields.values or path.suffix.lower() != ".json":
            return read_native(path, fields)
        raise UnknownDialect(
            "this is not a config of Hugging Face (model_type), gpt-neo or OpenAI (n_vocab and n_embd), "
            "mesh-transformer-jax (d_model) or launch (family). Describe the model as docs/configs.md shows."
        )
    except UnevenHeads as error:
        raise InputError(f"{path}: {error} Correct {fields.name_of('width')} or {fields.name_of('heads')}.") from None
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None


def read_mapping(path: Any, most_bytes: int) -> dict[str, Any]:
    """A JSON or YAML file that holds one mapping."""
    try:
        with path.open("rb") as file:
            content = file.read(most_bytes + 1)
        if kind := unread_model(content):
            raise InputError(f"it is {kind}")
        binary = is_binary(content)
        doubt = "Is it the right file?" + (" Weights go in --checkpoint." if binary else "")
        if len(content) > most_bytes:
            raise InputError(f"it is over the limit of {most_bytes:,} bytes. {doubt}")
        if binary:
            raise InputError(f"it is a binary file, not text. {doubt}")
        if not content.strip():
            raise InputError("it is empty.")
        is_json = path.suffix.lower() == ".json"
        values = json.loads(content) if is_json else yaml.load(content, _StrictLoader)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    except RecursionError:
        raise InputError(f"cannot read {path}: its values are nested too deeply.") from None
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        pasted = " It has no-break spaces: type plain ones." if "\xa0".encode() in content else ""
        raise InputError(f"{path}{line} is not valid YAML: {error.problem}.{pasted}") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path} line {error.lineno} is not valid JSON: {error.msg.lower()} at column {error.colno}. "
            "JSON allows no comments and no comma after the last value."
        ) from None
    except (UnicodeError, yaml.reader.ReaderError):
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold keys and their values, but it holds {brief(values)}.")
    return values


class _StrictLoader(yaml.SafeLoader):
    """Refuses aliases, which can expand without bound, and repeated keys, of which YAML would keep the last."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.MarkedYAMLError(problem="write this alias out in full", problem_mark=self.get_mark())
        return super().compose_node(parent, index)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{brief(key.value)} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

"""The config dialects that launch reads, and the bundled configs."""

from pathlib import Path
from typing import Any, Protocol

from launcher.config import finetuneanon, gpt_neo, gpt_neox, huggingface, mesh_transformer_jax, native, openai
from launcher.config.fields import Config, Fields
from launcher.config.files import MOST_CONFIG_BYTES, RepeatedKey, read_mapping
from launcher.errors import InputError
from launcher.spec import UnevenHeads


class Dialect(Protocol):
    """What a dialect's module defines."""

    NAME: str  # becomes `Config.dialect`

    def recognises(self, fields: Fields) -> bool: ...

    def read(self, path: Path, fields: Fields) -> Config: ...


# The first that recognises a file's keys reads it.
DIALECTS: tuple[Dialect, ...] = (
    native,
    finetuneanon,
    huggingface,
    gpt_neo,
    mesh_transformer_jax,
    openai,
    gpt_neox,
)
BUNDLED = Path(__file__).with_name("bundled")


class UnknownDialect(InputError):
    """The file is some other program's config."""


def bundled_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUNDLED.glob("*.yaml"))}


def read_config(path: Any) -> Config:
    """The config in a file of any dialect. `path` is a Path, or a remote file that acts as one."""
    return config_of(path, read_fields(path), str(path))


def read_fields(path: Any) -> Fields:
    """A config file's keys. Only gpt-neox's may repeat one: that tool takes the last."""
    try:
        return Fields(read_mapping(path, MOST_CONFIG_BYTES))
    except RepeatedKey:
        if path.is_file():  # a pipe cannot be read again
            fields = Fields(read_mapping(path, MOST_CONFIG_BYTES, last_key_wins=True))
            if gpt_neox.recognises(fields):
                return fields
        raise


def config_of(path: Any, fields: Fields, label: str) -> Config:
    """The config that a file's keys describe. `label` starts each error."""
    try:
        return _dialect_of(path, fields).read(path, fields)
    except UnevenHeads as error:
        fix = f" Correct {fields.name_of('width')} or {fields.name_of('heads')}."
        raise InputError(f"{label}: ", *error.parts, fix) from None
    except InputError as error:
        raise type(error)(f"{label}: ", *error.parts) from None


def _dialect_of(path: Any, fields: Fields) -> Dialect:
    for dialect in DIALECTS:
        if dialect.recognises(fields):
            return dialect
    if path.suffix.lower() != ".json":
        return native  # whose reader names the key that is misspelled or missing
    raise UnknownDialect(
        "this is not a config of Hugging Face (model_type), gpt-neo or OpenAI (n_vocab and n_embd), "
        "mesh-transformer-jax (d_model), gpt-neox (num_layers and hidden_size) or launch (family). Describe the "
        "model as docs/configs.md shows."
    )

"""One config from several YAML files, as gpt-neox takes a model's file and a machine's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from launcher.config import gpt_neox
from launcher.config.dialects import config_of
from launcher.config.fields import Config, Fields
from launcher.config.files import MOST_CONFIG_BYTES, read_mapping
from launcher.errors import InputError, brief

MOST_FILES = 64


def read_merged(paths: Sequence[Any]) -> Config:
    """The config that gpt-neox's files make together. They may repeat a key, unless their order would then matter."""
    if len(paths) > MOST_FILES:
        raise InputError(f"{paths[0].parent} has over {MOST_FILES} configs. Name those of the run, with commas.")
    label = " with ".join(map(str, paths))
    files = [read_mapping(path, MOST_CONFIG_BYTES, last_key_wins=True) for path in paths]
    files = [gpt_neox.with_underscores(values) for values in files]
    merged = {key: value for values in files for key, value in values.items()}
    if not gpt_neox.recognises(Fields(merged)):
        raise InputError(f"{label}: only gpt-neox's configs can be merged. Give one file.")
    config = config_of(paths[0], Fields(merged), label)

    def changes_model(key: str, value: Any) -> bool:
        return config_of(paths[0], Fields(merged | {key: value}), label).spec != config.spec

    for path, values in zip(paths, files, strict=True):
        for key, value in values.items():
            if value != merged[key] and changes_model(key, value):
                raise InputError(
                    f"{label} describe different models: {key} is {brief(value)} in {path.name}, and "
                    f"{brief(merged[key])} in another. Name only the files of this run, with commas between them."
                )
    return replace(config, merged_paths=tuple(paths[1:]))

"""The configs that training loops pickle beside their weights: nanoGPT's, build-nanogpt's and transformers'."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from launcher.checkpoints.formats.description import Description
from launcher.checkpoints.formats.pickles import Placeholder, entries_in
from launcher.checkpoints.formats.torch_search import containers_in
from launcher.checkpoints.remote import AnyPath
from launcher.config import huggingface
from launcher.config.embedded import embedded_config
from launcher.config.fields import MOST_LAYERS

CHARACTER_TABLE = "meta.pkl"
# nanoGPT's keys, each with transformers'.
_NANOGPT_SIZES = {"n_layer": "n_layer", "n_head": "n_head", "n_embd": "n_embd", "block_size": "n_positions"}
_MOST_CONFIGS = 16
_MOST_KEYS = 1000
_LONGEST_TEXT = 200


def description_in(path: AnyPath, tree: Any) -> Description | None:
    top = entries_in(tree)
    settings = top.get("config")
    if _has_nanogpt_sizes(top.get("model_args")):
        description = _nanogpt(path, top["model_args"], "gelu")
        return replace(description, tokenizer=_character_table(path, entries_in(settings).get("dataset")))
    if isinstance(settings, Placeholder) and settings.name.endswith(".GPTConfig") and _has_nanogpt_sizes(settings):
        is_nanogpts_class = "bias" in entries_in(settings)  # build-nanogpt's has no such field
        return _nanogpt(path, settings, "gelu" if is_nanogpts_class else "gelu_new")
    return _transformers(path, tree)


def _has_nanogpt_sizes(value: object) -> bool:
    return all(entries_in(value).get(key) is not None for key in _NANOGPT_SIZES)


def _nanogpt(path: AnyPath, sizes: object, activation: str) -> Description:
    stated = entries_in(sizes)
    values = {ours: _plain(stated[key]) for key, ours in _NANOGPT_SIZES.items()}
    values["vocab_size"] = _plain(stated.get("vocab_size"))
    config = embedded_config(path, "nanogpt", values, model_type="gpt2", activation_function=activation)
    return Description(replace(config, implies_gpt2_tokens=True))


def _character_table(path: AnyPath, dataset: object) -> AnyPath | None:
    """A character model's table: beside the checkpoint, or where nanoGPT keeps it, in a folder that holds the run's."""
    folder = path.absolute().parent
    places = [folder]
    if isinstance(dataset, str) and re.fullmatch(r"\w[\w .+-]{0,200}", dataset):
        places += [root / "data" / dataset for root in (folder, folder.parent, folder.parent.parent)]
    return next((place / CHARACTER_TABLE for place in places if (place / CHARACTER_TABLE).is_file()), None)


def _transformers(path: AnyPath, tree: Any) -> Description | None:
    """The description by a pickled config of transformers, unless several disagree."""
    model_types = {
        re.sub("LMHeadModel|ForCausalLM", "Config", each.architecture): name
        for name, each in huggingface.MODEL_TYPES.items()
    }
    configs = []
    for _, value in containers_in(tree):
        if not (isinstance(value, Placeholder) and value.name.startswith("transformers.")):
            continue
        if model_type := model_types.get(value.name.rpartition(".")[2]):
            values = _plain_entries(entries_in(value)) | {"model_type": model_type}
            configs.append(embedded_config(path, huggingface.NAME, values))
        if len(configs) > _MOST_CONFIGS:
            return None
    return Description(configs[0]) if len({config.spec for config in configs}) == 1 else None


def _plain_entries(entries: Mapping[Any, Any]) -> dict[str, Any]:
    if len(entries) > _MOST_KEYS:
        return {}
    return {key: _plain(value) for key, value in entries.items() if isinstance(key, str)}


def _plain(value: object) -> object:
    """A value that is safe to print: a pickle's lists can hold each other, and so be of any size."""
    if isinstance(value, list | tuple) and len(value) <= MOST_LAYERS:
        return [_scalar(item) for item in value]
    return _scalar(value)


def _scalar(value: object) -> object:
    if isinstance(value, str):
        return value[:_LONGEST_TEXT]
    if isinstance(value, int | float | None):
        return value
    return f"a pickled {type(value).__name__}" if value else None

"""The files that lie beside converted weights: the config, the tokenizer, and the model's settings for generating."""

import json
from pathlib import Path
from typing import Any

from launcher.checkpoints.writers.export import Export
from launcher.config.generation import GENERATION_CONFIG
from launcher.config.huggingface import token_ids_value
from launcher.tokenizer.kinds import LIKE_T5, stated_class
from launcher.tokenizer.loading import SavedTokenizer
from launcher.tokenizer.sentencepiece import SentencePieceTokenizer
from launcher.tokenizer.settings import END_OF_TEXT, SPECIAL_LISTS, SPECIAL_ROLES

_SENTENCEPIECE = "spiece.model"
DESCRIPTION_FILES = ("config.json", GENERATION_CONFIG, "tokenizer.json", "tokenizer_config.json", _SENTENCEPIECE)
# The rest of tokenizer_config.json is in tokenizer.json, or names the files and code of the source's own class.
_CARRIED = (
    *("model_max_length", "padding_side", "truncation_side", "clean_up_tokenization_spaces"),
    *("add_bos_token", "split_special_tokens", "model_input_names"),
)


def write_description(export: Export, folder: Path, config: dict[str, Any]) -> None:
    _write_json(folder / "config.json", config)
    if own := export.generation_config.values:
        # The end tokens are those that a run of the source has, wherever it found them.
        values = {key: value for key, value in own.items() if key not in ("_from_model_config", "eos_token_id")}
        _write_json(folder / GENERATION_CONFIG, values | {"eos_token_id": token_ids_value(export.end_tokens)})
    if saved := export.saved_tokenizer:
        _write_tokenizer(saved, folder, export.end_tokens)


def _write_tokenizer(saved: SavedTokenizer, folder: Path, end_tokens: tuple[int, ...]) -> None:
    if isinstance(saved.tokenizer, SentencePieceTokenizer):
        (folder / _SENTENCEPIECE).write_bytes(saved.tokenizer.content)
        values = _sentencepiece_config(saved)
    else:
        (folder / "tokenizer.json").write_text(saved.tokenizer.to_str(), "utf-8")
        values = _tokenizer_config(saved, end_tokens)
    _write_json(folder / "tokenizer_config.json", values)


def _sentencepiece_config(saved: SavedTokenizer) -> dict[str, Any]:
    """The source's settings in one file. No tokenizer.json can say what the model does, so they keep their class."""
    values: dict[str, Any] = {"extra_ids": 0}
    values |= {key: value for key, value in saved.settings.values.items() if not key.endswith("_file")}
    kind = stated_class(saved.folder)
    values["tokenizer_class"] = kind if kind.startswith(LIKE_T5) else "T5Tokenizer"
    added = saved.tokenizer.get_added_tokens_decoder()
    values["added_tokens_decoder"] = {str(index): added[index].__getstate__() for index in sorted(added)}
    if template := saved.chat_template():
        values["chat_template"] = template
    return values


def _tokenizer_config(saved: SavedTokenizer, end_tokens: tuple[int, ...]) -> dict[str, Any]:
    tokenizer = saved.tokenizer
    settings = saved.settings
    end = tokenizer.id_to_token(end_tokens[0]) if end_tokens else None
    stock = END_OF_TEXT if tokenizer.token_to_id(END_OF_TEXT) is not None else end
    values: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": stock, "eos_token": end}
    values |= {role: text for role in SPECIAL_ROLES if (text := settings.special_token(role))}
    if listed := settings.listed_special_tokens():
        values[SPECIAL_LISTS[0]] = listed
    if "max_len" in settings.values:  # transformers 2's name
        values["model_max_length"] = settings.values["max_len"]
    values |= {key: settings.values[key] for key in _CARRIED if key in settings.values}
    splitter = getattr(tokenizer, "pre_tokenizer", None)
    if getattr(splitter, "add_prefix_space", False):  # transformers 4 would otherwise turn it off
        values["add_prefix_space"] = True
    if template := saved.chat_template():
        values["chat_template"] = template
    return values


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")

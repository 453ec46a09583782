"""Finds a model's tokenizer and its end-of-text tokens."""

import logging
from pathlib import Path

from launcher.checkpoints.folders import Folder, HubFolder, PlainFolder
from launcher.checkpoints.remote import AnyPath
from launcher.checkpoints.source import Source, locate
from launcher.config.dialects import bundled_configs, read_config
from launcher.config.generation import GenerationConfig
from launcher.errors import InputError, LaunchError, Option
from launcher.tokenizer.kinds import OTHER_KINDS, VOCABULARY_FILES
from launcher.tokenizer.loading import (
    SavedTokenizer,
    carried_tokenizer,
    count_real_tokens,
    read_tokenizer,
    tokenizer_in,
)
from launcher.tokenizer.settings import END_OF_TEXT, SETTINGS_FILES, start_tokens
from launcher.tokenizer.training_run import training_files
from launcher.tokenizer.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_GPT2_TOKENS = 50257
_GPT2_END = (50256,)


def find_tokenizer(source: Source, size: int) -> SavedTokenizer | None:
    """The model's tokenizer, or None. It is never a guess: a model of GPT-2's size may have other tokens."""
    options = source.options
    config = source.config
    if options.tokenizer is not None:
        return _named(options.tokenizer, Path())
    for folder in source.adapter.folders if source.adapter else ():
        if own := tokenizer_in(folder):
            return own
    named = config.tokenizer
    base = config.path.parent
    if named and named != config.checkpoint and options.checkpoint is None:
        return _named(named, base)
    if carried := carried_tokenizer(source.checkpoint):
        _require_own_table(source, carried, size)
        return carried
    if files := training_files(source):
        vocabulary, *merges = files
        return read_tokenizer(PlainFolder(vocabulary.parent), vocabulary.name, merges=next(iter(merges), None))
    folders = _tokenizer_folders(source)
    for folder in folders:
        if beside := tokenizer_in(folder):
            return beside
        if folder.first_of(*OTHER_KINDS):  # the base's tokenizer must not stand in for it
            return None
    settings_folder = next((folder for folder in folders if folder.first_of(*SETTINGS_FILES)), None)
    if named and size == config.spec.vocab_size:
        return _named(named, base, settings_folder)
    if _always_used_gpt2(source, size):
        try:
            return _named("gpt2", Path(), settings_folder)
        except LaunchError as error:  # token ids still work
            log.warning("GPT-2's tokenizer cannot be had: %s", error)
    return None


def describe_vocabulary(source: Source, size: int, saved: SavedTokenizer | None, own: GenerationConfig) -> Vocabulary:
    ends = tuple(token for token in _end_tokens(source, saved, own) if token < size)
    if saved:
        real_size = min(size, count_real_tokens(saved.tokenizer))
    elif _always_used_gpt2(source, size):
        real_size = _GPT2_TOKENS
    else:
        real_size = size
    real_size = max([real_size, *(token + 1 for token in ends)])
    if saved:
        return Vocabulary(size, real_size, ends, saved.tokenizer, start_tokens(saved.tokenizer))
    return Vocabulary(size, real_size, ends, None, unread_file=_unread_file(source))


def _require_own_table(source: Source, saved: SavedTokenizer, size: int) -> None:
    """nanoGPT writes a dataset's table anew whenever its text is prepared, so it may no longer be the model's."""
    table = source.checkpoint.description.tokenizer if source.checkpoint.description else None
    count = saved.tokenizer.get_vocab_size()
    if isinstance(table, AnyPath) and count != size:
        raise InputError(
            f"{table} has {count} characters, but {source.checkpoint} was trained with {size}. Give its own with ",
            Option("tokenizer"),
            ".",
        )


def _tokenizer_folders(source: Source) -> tuple[Folder, ...]:
    return source.folders if source.is_on_hub else source.folders_with_config


def _unread_file(source: Source) -> str | None:
    for folder in _tokenizer_folders(source):
        if name := folder.first_of(*OTHER_KINDS):
            return f"{folder}/{name}"
    return None


def _always_used_gpt2(source: Source, size: int) -> bool:
    is_implied = source.checkpoint.implies_gpt2_tokens or any(config.implies_gpt2_tokens for config in source.configs)
    return is_implied and size >= _GPT2_TOKENS


def _end_tokens(source: Source, saved: SavedTokenizer | None, own: GenerationConfig) -> tuple[int, ...]:
    """The tokens that end a text. An id that somebody chose wins over one that a library wrote by default."""
    in_configs = [config.end_tokens for config in source.configs]
    if source.config.dialect == "launch" and source.config.end_tokens not in (None, _GPT2_END):
        return source.config.end_tokens or ()
    if own.end_tokens not in (None, _GPT2_END) and not own.is_derived:
        return own.end_tokens or ()
    stated = next((tokens for tokens in (own.end_tokens, *in_configs) if tokens is not None), _GPT2_END)
    if saved is None:
        is_unknown = source.config.spec.family == "gpt-neox" and not _always_used_gpt2(source, _GPT2_TOKENS)
        return () if is_unknown and stated == _GPT2_END else stated  # in NeoX's tokenizer, that id is a run of spaces
    # transformers writes GPT-2's id by default, and a fine-tune that adds an end token keeps its base's config.
    stock = saved.tokenizer.token_to_id(END_OF_TEXT)
    if stated not in (_GPT2_END, (stock,)):
        return stated
    known = (token for token in (saved.special_id("eos_token"), stock) if token is not None)
    return tuple(dict.fromkeys(known)) or stated


def _holds_tokenizer(path: AnyPath) -> bool:
    return path.is_dir() and PlainFolder(path).first_of(*VOCABULARY_FILES) is not None


def _named(text: str, base: AnyPath, settings_folder: Folder | None = None) -> SavedTokenizer:
    """The tokenizer that a bundled name, a path or a hub id stands for."""
    bundled = bundled_configs().get(text.lower())
    if bundled and not _holds_tokenizer(base / text):
        place: AnyPath | HubFolder = HubFolder(read_config(bundled).tokenizer or text, None)
    else:
        place = locate(text, base, None, Option("tokenizer"))
    if not isinstance(place, HubFolder) and not place.is_dir():
        return read_tokenizer(PlainFolder(place.parent), place.name, settings_folder)
    folder = place if isinstance(place, HubFolder) else PlainFolder(place)
    if saved := tokenizer_in(folder, settings_folder):
        return saved
    raise InputError(
        f"{place} has no tokenizer that launch reads, such as a tokenizer.json, vocab.json, spiece.model or BERT's "
        "vocab.txt. Give the folder that has one."
    )

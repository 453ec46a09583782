"""Finds a model's tokenizer and its end-of-text token."""

import logging
from pathlib import Path

from tokenizers import Tokenizer

from launcher.checkpoints.folders import HubFolder, PlainFolder
from launcher.checkpoints.remote import AnyPath
from launcher.checkpoints.source import Source, locate
from launcher.checkpoints.tokenizer import END_OF_TEXT, count_real_tokens, read_tokenizer, tokenizer_in
from launcher.checks.prompts import Vocabulary
from launcher.config.files import bundled_configs, read_config
from launcher.errors import InputError, LaunchError

log = logging.getLogger(__name__)

_GPT2_TOKENS = 50257
_GPT2_END = (50256,)


def find_vocabulary(source: Source, size: int) -> Vocabulary:
    tokenizer, real_size = _stated_tokenizer(source, size), size
    if tokenizer is None and size >= _GPT2_TOKENS and _always_used_gpt2(source):
        try:
            tokenizer = _named("gpt2", Path())
        except LaunchError as error:  # token ids still work
            log.warning("GPT-2's tokenizer cannot be had: %s", error)
            real_size = _GPT2_TOKENS
    if tokenizer is not None:
        real_size = min(size, count_real_tokens(tokenizer))
    ends = tuple(token for token in _end_tokens(source, tokenizer) if token < size)
    return Vocabulary(size, max([real_size, *(token + 1 for token in ends)]), ends, tokenizer)


def _stated_tokenizer(source: Source, size: int) -> Tokenizer | None:
    """Never a guess: a model with GPT-2's number of tokens may have other tokens."""
    options, config = source.options, source.config
    if options.tokenizer is not None:
        return _named(options.tokenizer, Path())
    named, base = config.tokenizer, config.path.parent
    if named and named != config.checkpoint and options.checkpoint is None:
        return _named(named, base)
    folders = source.folders if source.is_on_hub else (*source.folders, PlainFolder(base))
    beside = next(filter(None, map(tokenizer_in, folders)), None)
    return _named(named, base) if beside is None and named and size == config.spec.vocab_size else beside


def _always_used_gpt2(source: Source) -> bool:
    configs = filter(None, (source.config, source.saved_config))
    return source.checkpoint.layout == "mtj" or any(config.implies_gpt2_tokens for config in configs)


def _end_tokens(source: Source, tokenizer: Tokenizer | None) -> tuple[int, ...]:
    configs = filter(None, (source.config, source.saved_config))
    stated = next((config.end_tokens for config in configs if config.end_tokens is not None), _GPT2_END)
    # transformers writes GPT-2's id into the configs of models with tokenizers of their own.
    if stated == _GPT2_END and tokenizer and (own := tokenizer.token_to_id(END_OF_TEXT)) is not None:
        return (own,)
    return stated


def _named(text: str, base: AnyPath) -> Tokenizer:
    bundled = bundled_configs().get(text.lower())
    if bundled and not ((base / text).is_dir() and tokenizer_in(PlainFolder(base / text))):
        place: AnyPath | HubFolder = HubFolder(read_config(bundled).tokenizer or text, None)
    else:
        place = locate(text, base, None, "--tokenizer")
    if not isinstance(place, HubFolder) and not place.is_dir():
        return read_tokenizer(PlainFolder(place.parent), place.name)
    if tokenizer := tokenizer_in(place if isinstance(place, HubFolder) else PlainFolder(place)):
        return tokenizer
    raise InputError(f"{place} has no tokenizer.json, vocab.json or encoder.json. Give the folder that has one.")

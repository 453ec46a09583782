"""Which tokens keep a completion within a JSON schema or a regular expression. llguidance does the parsing."""

import json
import re
import threading
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark
from numpy.typing import NDArray

from launcher.errors import InputError, Option, brief
from launcher.tokenizer.token_text import TokenText
from launcher.tokenizer.vocabulary import WORD_BITS, Vocabulary
from launcher.util.limited import OverLimitError, run_limited
from launcher.util.sizes import ceil_div

MOST_GRAMMAR_CHARACTERS = 50_000
MOST_SCHEMA_DEPTH = 64
_MOST_COMPILE_SECONDS = 1
_MOST_COMPILE_BYTES = 512 << 20
_CHILD = Path(__file__).with_name("grammar_child.py")
_LIMITS = LLParserLimits(max_lexer_states=20_000, verbose_errors=False)  # a state takes up to 2 kB
# Free white space lets a small model write blank lines for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Forcing would allow only the tokenizer's own spelling of a fixed text, which depends on what came before it.
_LARK_OPTIONS = '%llguidance {"no_forcing": true}\n'
_BUILDING_TRIE = threading.Lock()


class Matcher:
    """One completion's place in a grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary, option: Option) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._option = option
        self._has_ended = False

    def allowed(self) -> NDArray[np.uint32]:
        """The tokens that may come next: token i is bit i % 32 of word i // 32. End tokens need a complete text."""
        is_complete = self._matcher.is_accepting()
        words = np.frombuffer(self._matcher.compute_bitmask(), np.uint32).copy()
        if self._matcher.is_error():
            raise InputError(self._option, f" cannot be followed: {_reason(self._matcher.get_error())}")
        word, bit = divmod(self._vocabulary.size, WORD_BITS)
        words[word] &= (1 << bit) - 1  # without the parser's own end token
        if is_complete:
            for token in self._vocabulary.end_tokens:
                words[token // WORD_BITS] |= 1 << token % WORD_BITS
        return words[: ceil_div(self._vocabulary.size, WORD_BITS)]

    def advance(self, token: int) -> None:
        """Takes an allowed token. Any other makes the next `allowed` raise."""
        if token in self._vocabulary.end_tokens and self._matcher.is_accepting():
            self._has_ended = True
        else:
            self._matcher.consume_token(token)

    @property
    def is_finished(self) -> bool:
        """Whether the text is complete, and nothing can follow it."""
        return self._has_ended or (self._matcher.is_stopped() and not self._matcher.is_error())

    def copy(self) -> "Matcher":
        twin = Matcher(self._matcher.deep_copy(), self._vocabulary, self._option)
        twin._has_ended = self._has_ended
        return twin


class Grammar:
    """A JSON schema or a regular expression, compiled for one vocabulary."""

    def __init__(
        self, vocabulary: Vocabulary, json_schema: Mapping[str, Any] | None = None, regex: str | None = None
    ) -> None:
        if json_schema is not None:
            option = Option("json_schema")
            rule = _schema_rule(json_schema)
        else:
            assert regex is not None
            option = Option("regex")
            rule = _regex_rule(regex)
        vocabulary.require_tokenizer(option)
        grammar = f"{_LARK_OPTIONS}start: {rule}"
        if problem := _trial(grammar):
            raise InputError(option, f" cannot be used: {problem}")
        with _BUILDING_TRIE:  # so that requests which come together build it once
            trie = _trie(vocabulary)
        matcher = LLMatcher(trie, grammar, log_level=0, limits=_LIMITS)
        self._start = Matcher(matcher, vocabulary, option)
        self._start.allowed()  # a grammar that no token can start fails before any work is done

    def matcher(self) -> Matcher:
        """A matcher at the start of a completion."""
        return self._start.copy()


def _schema_rule(schema: Mapping[str, Any]) -> str:
    option = Option("json_schema")
    if _is_deeper(schema, MOST_SCHEMA_DEPTH):
        raise InputError(option, f" is nested over {MOST_SCHEMA_DEPTH} levels deep. Move its parts to $defs.")
    try:
        text = json.dumps(dict(schema), allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise InputError(option, f" must hold only JSON values: {error}.") from None
    _require_short_text(option, text)
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_OPTIONS})


def _regex_rule(regex: str) -> str:
    _require_short_text(Option("regex"), regex)
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it
        raise InputError(Option("regex"), " ends in a lone backslash. Write two to match one.")
    escaped = regex_to_lark(regex, "dw")  # as in JSON Schema, \d and \w are ASCII
    return f"/{escaped}/"


def _require_short_text(option: Option, text: str) -> None:
    if len(text) > MOST_GRAMMAR_CHARACTERS:
        raise InputError(option, f" has {len(text):,} characters, but the limit is {MOST_GRAMMAR_CHARACTERS:,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(option, f" has {brief(text[error.start])}, which is half of a character.") from None


def _is_deeper(value: object, levels: int) -> bool:
    """Whether lists and objects are nested in `value` more than `levels` deep."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return False
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in value)


@lru_cache(maxsize=64)
def _trial(grammar: str) -> str:
    """Why the grammar cannot be compiled within the limits, or the empty text."""
    try:
        error = run_limited(_CHILD, grammar, _MOST_COMPILE_SECONDS, _MOST_COMPILE_BYTES)
    except OverLimitError:
        return f"compiling it takes over {_MOST_COMPILE_SECONDS} second, or too much memory. Simplify it."
    return _reason(error) if error else ""


def _reason(error: str) -> str:
    """llguidance's error in one sentence, without its listing of the grammar that we wrote."""
    if error.startswith("NoExtensionBias"):
        return "none of the model's tokens can come next, and the text is not complete."
    if error.startswith(("lexer error", "Parser Error")):
        return "it leaves too many possibilities open at once. Simplify it."
    if "coerce_one_of" in error:
        return "the choices of a oneOf overlap. Use anyOf."
    if "retriever" in error:
        return "a $ref names another document, and none is fetched. Copy it into $defs."
    syntax = re.search("^error: (.*)", error, re.MULTILINE)
    reason = syntax[1] if syntax else error.splitlines()[0]
    reason = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", reason)
    return reason[:200].rstrip(".") + "."


class _Tokens:
    """A vocabulary as llguidance reads one. Its end token lies past ours, of which there may be none or several."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        tokenizer = vocabulary.require_tokenizer("a grammar")
        added = tokenizer.get_added_tokens_decoder()
        marks = {token for token, entry in added.items() if entry.special} | set(vocabulary.end_tokens)
        text = TokenText(tokenizer)
        self.tokens = [b""] * (vocabulary.size + 1)  # a token with no bytes is never allowed
        for token in range(vocabulary.real_size):
            if token not in marks:
                self.tokens[token] = text.bytes_of(token)
        self.eos_token_id = vocabulary.size
        self.special_token_ids = [self.eos_token_id]

    def __call__(self, _text: bytes) -> list[int]:
        """The tokens of a forced text, of which there is none."""
        return []


@lru_cache(maxsize=1)
def _trie(vocabulary: Vocabulary) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Tokens(vocabulary)))

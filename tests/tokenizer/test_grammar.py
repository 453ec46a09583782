"""Token masks, against a list of every text of a small language, and against `re` and pydantic."""

import random
import re
from itertools import product
from typing import Literal

import numpy as np
import pydantic
import pytest
from tokenizers import Tokenizer, decoders, models

from launcher import InputError
from launcher.tokenizer.byte_level import token_bytes
from launcher.tokenizer.grammar import MOST_GRAMMAR_CHARACTERS, Grammar
from launcher.tokenizer.token_text import TokenText
from launcher.tokenizer.vocabulary import Vocabulary
from tests.tiny import END, TOKENS, byte_tokenizer

TOKENIZER = byte_tokenizer()
VOCABULARY = Vocabulary(
    288, TOKENS, (END,), TOKENIZER
)  # padded to whole words, so the parser's end token needs another


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(matcher.allowed().view(np.uint8), bitorder="little")).tolist()


def random_text(grammar, draws):
    matcher = grammar.matcher()
    tokens = []
    while not matcher.is_finished:
        tokens.append(draws.choice(allowed(matcher)))
        matcher.advance(tokens[-1])
    return TOKENIZER.decode(tokens)


def test_a_mask_holds_exactly_the_tokens_that_lead_to_a_whole_text():
    grammar = Grammar(VOCABULARY, regex=r"(the|in|é)( the| a/b)?\.?")
    texts = ["".join(parts).encode() for parts in product(["the", "in", "é"], ["", " the", " a/b"], ["", "."])]
    pieces = [token_bytes(TOKENIZER.id_to_token(token)) for token in range(END)]
    reached = set()
    waiting = [(grammar.matcher(), b"")]
    while waiting:
        matcher, start = waiting.pop()
        expected = [token for token in range(END) if any(text.startswith(start + pieces[token]) for text in texts)]
        assert allowed(matcher) == expected + [END] * (start in texts)
        assert matcher.is_finished == (not expected)
        reached.add(start)
        for token in expected:
            following = matcher.copy()
            following.advance(token)
            waiting.append((following, start + pieces[token]))
    assert reached >= set(texts)


def test_random_walks_give_what_pydantic_and_re_accept():
    class Boat(pydantic.BaseModel, extra="forbid", strict=True):
        name: str = pydantic.Field(max_length=6)
        oars: int = pydantic.Field(ge=2, le=12)

    class Fleet(pydantic.BaseModel, extra="forbid", strict=True):
        wind: Literal["none", "gale"] | None
        boats: list[Boat] = pydantic.Field(min_length=1, max_length=3)

    draws = random.Random(0)
    pattern = r"[A-Z]\w{1,4}(, [\d.]{1,3}){0,2}[<|>猫]"
    schema = Grammar(VOCABULARY, json_schema=Fleet.model_json_schema())
    regex = Grammar(VOCABULARY, regex=pattern)
    for _ in range(30):
        assert 1 <= len(Fleet.model_validate_json(random_text(schema, draws)).boats) <= 3
        assert re.fullmatch(pattern, random_text(regex, draws))


def test_a_special_token_is_not_its_text_and_every_end_token_ends():
    period = TOKENIZER.token_to_id(".")
    matcher = Grammar(Vocabulary(TOKENS, TOKENS, (period, END), TOKENIZER), regex=".+").matcher()
    assert {period, END}.isdisjoint(allowed(matcher))
    matcher.advance(TOKENIZER.token_to_id("the"))
    assert {period, END} <= set(allowed(matcher))
    matcher.advance(period)
    assert matcher.is_finished


def test_tokens_keep_their_space_and_their_stray_bytes():
    words = ["a", "▁a", "<0xE7>", "<0x41>", "\ufffd"]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    text = TokenText(tokenizer)
    assert [text.bytes_of(token) for token in range(6)] == [b"a", b" a", b"\xe7", b"A", "\ufffd".encode(), b""]


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


CHAIN = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(1500)} | {"1500": {}}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"regex": "(a"}, "regex cannot be used: unclosed group."),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "\ud800"}, "half of a character"),
        ({"regex": "a" * (MOST_GRAMMAR_CHARACTERS + 1)}, "50,001 characters, but the limit is 50,000"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "Unimplemented keys"),
        ({"json_schema": {"$ref": "other.json"}}, "none is fetched"),
        ({"json_schema": {"const": float("nan")}}, "only JSON values"),
        ({"json_schema": nested(64)}, "over 64 levels"),
        ({"json_schema": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "too much memory"),
        ({"json_schema": {"patternProperties": {f"^p{number}x": {} for number in range(2000)}}}, "over 1 second"),
    ],
)
def test_a_grammar_that_cannot_be_held_to_is_refused(given, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Grammar(VOCABULARY, **given)


def test_a_grammar_that_the_vocabulary_cannot_spell_is_refused():
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}))
    tokenizer.decoder = decoders.Fuse()
    with pytest.raises(InputError, match="none of the model's tokens"):
        Grammar(Vocabulary(2, 2, (), tokenizer), json_schema={"type": "object"})

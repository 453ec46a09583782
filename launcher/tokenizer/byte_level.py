"""Byte-level BPE, GPT-2's kind of tokenizer: built from its tables, or from the tokens' bytes alone."""

from collections.abc import Mapping
from itertools import pairwise

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from launcher.checkpoints.formats.description import BpeTables, TokenBytes
from launcher.tokenizer.settings import END_OF_TEXT

BYTES = 256
_UNPRINTABLE = (*range(33), *range(127, 161), 173)  # spelt from U+0100 on
_FROM_SPELLING = dict(enumerate(_UNPRINTABLE, BYTES))
_TO_SPELLING = {byte: code for code, byte in _FROM_SPELLING.items()}
_MOST_LOOK_UPS = 20_000_000  # GPT-2's vocabulary takes about a million


def token_bytes(token: str) -> bytes:
    """What an entry of a byte-level vocabulary stands for."""
    return token.translate(_FROM_SPELLING).encode("latin-1", "backslashreplace")


def byte_level_bpe(vocabulary: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if END_OF_TEXT in vocabulary:
        tokenizer.add_special_tokens([END_OF_TEXT])
    return tokenizer


def from_tables(tables: BpeTables) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(tables.tokens)}
    if len(vocabulary) < len(tables.tokens):
        raise ValueError("it has one token twice")
    merges = [merge.partition(" ")[::2] for merge in tables.merges]
    if not all(left + right in vocabulary for left, right in merges):
        raise ValueError("one of its merges makes no token")
    tokenizer = byte_level_bpe(vocabulary, merges)
    tokenizer.add_tokens([AddedToken(tables.tokens[index], special=special) for index, special in tables.added.items()])
    return tokenizer


def recovered_tables(stored: TokenBytes) -> BpeTables:
    """The tables of a vocabulary that has lost its merges. It raises ValueError unless they follow from the ids.

    BPE numbers its tokens as it learns them, so the earlier merges leave each one in the two parts that made it.
    """
    tokens = [content.decode("latin-1").translate(_TO_SPELLING) for content in stored.tokens]
    ranks = {token: 0 for token in tokens if len(token) == 1}
    if len(ranks) < BYTES:
        raise ValueError("it does not have a token for every byte")
    if sum(len(token) ** 2 for token in tokens) > 2 * _MOST_LOOK_UPS:
        raise ValueError("its tokens are too long")
    end = tokens.index(END_OF_TEXT) if END_OF_TEXT in tokens else 0
    learnt_count = end if end >= BYTES else len(tokens)  # words after the end token were appended
    merges = []
    added = {}
    for index, token in enumerate(tokens):
        if len(token) == 1:
            continue
        parts = _merged(token, ranks) if index < learnt_count else []
        is_mark = token.startswith(("<", "[")) and token.endswith((">", "]"))
        if len(parts) == 2:
            merges.append(" ".join(parts))
            ranks[token] = index
        elif is_mark or index >= learnt_count:
            tokens[index] = stored.tokens[index].decode()
            added[index] = is_mark
        else:
            raise ValueError(f"no two earlier tokens make token {index}")
    return BpeTables(tokens, merges, added)


def _merged(token: str, ranks: Mapping[str, int]) -> list[str]:
    """A token's parts, once every known merge is made, the earliest first."""
    parts = list(token)
    while True:
        pairs = enumerate(pairwise(parts))
        possible = [(ranks[left + right], place) for place, (left, right) in pairs if left + right in ranks]
        if not possible:
            return parts
        _, place = min(possible)
        parts[place : place + 2] = [parts[place] + parts[place + 1]]

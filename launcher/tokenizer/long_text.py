"""Tokenizes a text of any length in bounded memory, to the ids that it would get as a whole.

The text is cut only at a word's end, and only where the tokens before the cut do not depend on what follows. Each part
is encoded after the end of the last, since a tokenizer may treat the start of a text in its own way.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from launcher.errors import InputError
from launcher.tokenizer.encoding import encode_text
from launcher.tokenizer.input_processor import MOST_PROMPT_CHARACTERS
from launcher.tokenizer.sentencepiece import AnyTokenizer

_MARGIN = 256  # characters on each side of a cut; more than any token has
_CUTS_TRIED = 32  # for each piece that comes
_WORD_END = re.compile(r"(?<=\w)(?=\W)")
_SEARCHED = 4096  # characters before the last margin


def encode_in_parts(tokenizer: AnyTokenizer, pieces: Iterable[str]) -> Iterator[list[int]]:
    """The ids of the text that the pieces make, a run at a time."""
    text = ""  # the margin before the last cut, and all that has come since
    done_characters = 0
    done_tokens = 0
    for piece in pieces:
        text += piece
        cut = _find_cut(tokenizer, text, done_characters)
        if cut is not None:
            yield encode_text(tokenizer, text[:cut])[done_tokens:]
            done_characters = _MARGIN
            done_tokens = len(encode_text(tokenizer, text[cut - _MARGIN : cut]))
            text = text[cut - _MARGIN :]
        elif len(text) > MOST_PROMPT_CHARACTERS:
            raise InputError(
                f"it has no break between words in {MOST_PROMPT_CHARACTERS:,} characters, which is the limit. "
                "Break it into lines."
            )
    yield encode_text(tokenizer, text)[done_tokens:]


def _find_cut(tokenizer: AnyTokenizer, text: str, after: int) -> int | None:
    """A place near the text's end that lies between two tokens however the text goes on, or None."""
    last = len(text) - _MARGIN
    first = max(after + _MARGIN, last - _SEARCHED)
    word_ends = [match.start() for match in _WORD_END.finditer(text, first, max(first, last))]
    for cut in islice(reversed(word_ends), _CUTS_TRIED):
        before = encode_text(tokenizer, text[cut - _MARGIN : cut])
        around = encode_text(tokenizer, text[cut - _MARGIN : cut + _MARGIN])
        if around[: len(before)] == before:
            return cut
    return None

"""SentencePiece's models, run by its own library: a conversion to `tokenizers` gives other ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer, models

from launcher.checkpoints.formats.description import MOST_TOKENS
from launcher.config.fields import Fields
from launcher.tokenizer.settings import TokenizerSettings, start_tokens

MOST_MODEL_BYTES = 16 << 20  # one of 256,000 pieces takes 5 MB
_SPACE = "▁"
_MOST_EXTRA_IDS = 10_000
_STRAY_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Encoding:
    ids: list[int]
    tokens: list[str]
    sequence_ids: list[int | None]  # None for a start token, and 0 for one of the text


class SentencePieceTokenizer:
    """A SentencePiece model with its settings, behind the methods of `tokenizers.Tokenizer` that launch uses."""

    def __init__(self, content: bytes, settings: TokenizerSettings) -> None:
        from sentencepiece import SentencePieceProcessor

        if not 0 < len(content) <= MOST_MODEL_BYTES:
            raise ValueError(f"it is empty, or over {MOST_MODEL_BYTES:,} bytes")
        self.content = content
        self._processor = processor = SentencePieceProcessor(model_proto=content)
        if len(processor) > MOST_TOKENS:
            raise ValueError(f"it has over {MOST_TOKENS:,} pieces")
        pieces: list[str] = processor.id_to_piece(list(range(len(processor))))
        fields = Fields(settings.values)
        extra_ids = fields.integer("extra_ids", 0, least=0, most=_MOST_EXTRA_IDS)
        sentinels = [f"<extra_id_{number}>" for number in reversed(range(extra_ids))]  # T5's, which count down
        own = {"unk_token": processor.unk_id(), "bos_token": processor.bos_id(), "eos_token": processor.eos_id()}
        self.settings = settings.with_defaults({role: pieces[index] for role, index in own.items() if index >= 0})

        # The table knows every token's id, and finds the added ones in a text.
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        self._table = Tokenizer(models.WordLevel(vocabulary, unk_token=pieces[processor.unk_id()]))
        self._table.add_special_tokens(sentinels)
        self.settings.apply(self._table)
        self._added = self._table.get_added_tokens_decoder()
        self._start = list(start_tokens(self._table))
        self._lower_case = fields.flag("do_lower_case", False)
        self._adds_space = "".join(processor.encode("a", out_type=str)).startswith(_SPACE)

        self.id_to_token = self._table.id_to_token
        self.token_to_id = self._table.token_to_id
        self.get_vocab = self._table.get_vocab
        self.get_vocab_size = self._table.get_vocab_size
        self.get_added_tokens_decoder = self._table.get_added_tokens_decoder

    def encode(self, text: str, add_special_tokens: bool = True) -> Encoding:
        start = self._start if add_special_tokens else []
        ids = list(start)
        spans = self._table.encode(text, add_special_tokens=False)
        for index, (first, stop) in zip(spans.ids, spans.offsets, strict=True):
            span = text[first:stop]
            if self._is_added(index, span):
                ids.append(index)
            else:
                ids += self.encode_pieces(span)
        sequence_ids: list[int | None] = [None if place < len(start) else 0 for place in range(len(ids))]
        return Encoding(ids, [self.id_to_token(index) or "" for index in ids], sequence_ids)

    def encode_pieces(self, text: str) -> list[int]:
        """The ids that the model itself gives a text. It does not look for added tokens."""
        return list(self._processor.encode(text.lower() if self._lower_case else text))

    def _is_added(self, index: int, span: str) -> bool:
        """The table gives the unknown token's id to ordinary text as well."""
        return index in self._added and span.strip() == self._added[index].content.strip()

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """The tokens' text. The library's own decoding would drop control tokens, and knows no added ones."""
        if skip_special_tokens:
            ids = [index for index in ids if not (index in self._added and self._added[index].special)]
        content = b"".join(map(self.bytes_of, ids))
        if self._adds_space and ids and (self.id_to_token(ids[0]) or "").startswith(_SPACE):
            content = content[1:]
        return _STRAY_BYTE.sub("\ufffd", content.decode(errors="surrogateescape"))

    def bytes_of(self, index: int) -> bytes:
        """What a token stands for within a text."""
        piece: str = self.id_to_token(index) or ""
        if index < len(self._processor) and self._processor.is_byte(index):
            return bytes.fromhex(piece[3:5])  # of <0xE7>
        return piece.replace(_SPACE, " ").encode()


AnyTokenizer = Tokenizer | SentencePieceTokenizer

"""The files that `launch score` reads. Every one is checked and tokenized before the model loads."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from launcher.cli.console import log
from launcher.cli.prompt_files import name_of, note_features, read_in_pieces, unseen_features
from launcher.errors import InputError
from launcher.tokenizer.long_text import encode_in_parts
from launcher.tokenizer.text_tokenizer import require_in_vocabulary
from launcher.tokenizer.vocabulary import Vocabulary

_ID = np.dtype(np.int32)
_BYTES_BETWEEN_REPORTS = 20_000_000


@dataclass
class Document:
    name: str
    offset: int  # of its first token, among those of all the files
    num_tokens: int = 0
    num_bytes: int = 0  # of its text in UTF-8, without a byte order mark, and with one byte for each line's end
    is_blank: bool = True
    unseen: set[str] = field(default_factory=set)  # features of its text that an editor does not show


class DocumentList:
    """Tokenized files, kept in a temporary file: any length takes the same memory, and a pipe is read once."""

    def __init__(self, paths: Iterable[Path], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = vocabulary.require_tokenizer("scoring a file")
        self._file = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115 - it lives as long as the list
        self._digest = hashlib.sha256()
        self.documents = [self._read(path) for path in paths]

    @property
    def identity(self) -> object:
        """What the processes of one run must agree on."""
        return self._digest.hexdigest(), [document.num_tokens for document in self.documents]

    def tokens(self, document: Document, start: int, stop: int) -> list[int]:
        self._file.seek((document.offset + start) * _ID.itemsize)
        ids: list[int] = np.frombuffer(self._file.read((stop - start) * _ID.itemsize), _ID).tolist()
        return ids

    def _read(self, path: Path) -> Document:
        document = Document(name_of(path), self._file.tell() // _ID.itemsize)
        self._append(document, list(self._vocabulary.start_tokens))
        try:
            for ids in encode_in_parts(self._tokenizer, _measured(path, document)):
                self._append(document, ids)
        except _Unreadable as error:
            raise InputError(*error.parts) from None
        except InputError as error:
            raise InputError(f"{document.name}: ", *error.parts) from None
        if document.is_blank:  # what a failed export or pipe leaves
            raise InputError(f"{document.name} is empty, so there is nothing to score. Leave it out.")
        if document.num_tokens < 2:
            raise InputError(f"{document.name} is too short: the first token is not scored. Give two or more.")
        note_features(sorted(document.unseen), document.name)
        return document

    def _append(self, document: Document, ids: list[int]) -> None:
        require_in_vocabulary(ids, self._vocabulary)
        content = np.array(ids, _ID).tobytes()
        self._file.write(content)
        self._digest.update(content)
        document.num_tokens += len(ids)


class _Unreadable(InputError):
    """A file cannot be read as text. The message names it already."""


def _measured(path: Path, document: Document) -> Iterator[str]:
    """A file's text in pieces, which are counted into its document as they pass."""
    next_report = _BYTES_BETWEEN_REPORTS
    tail = ""
    try:
        for piece in read_in_pieces(path, "the file"):
            document.num_bytes += len(piece.encode())
            document.is_blank = document.is_blank and piece.isspace()
            document.unseen.update(unseen_features(f"{tail}{piece}."))  # with a full stop, since it may go on
            tail = (tail + piece)[-2:]
            if document.num_bytes >= next_report:
                log.info("%s: tokenized %d MB", document.name, next_report // 1_000_000)
                next_report += _BYTES_BETWEEN_REPORTS
            yield piece
    except InputError as error:
        raise _Unreadable(*error.parts) from None
    document.unseen.update(unseen_features(tail.removesuffix("\n")))

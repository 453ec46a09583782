"""Tells which of a folder's files is its tokenizer."""

from launcher.checkpoints.folders import Folder
from launcher.checkpoints.formats.torch_configs import CHARACTER_TABLE
from launcher.config.files import MOST_CONFIG_BYTES, read_mapping
from launcher.tokenizer.settings import MOST_TOKENIZER_BYTES

MERGES_OF = {"vocab.json": "merges.txt", "encoder.json": "vocab.bpe"}
SENTENCEPIECE_FILES = ("spiece.model", "tokenizer.model", "sentencepiece.bpe.model")
WORDPIECE_FILE = "vocab.txt"
OTHER_KINDS = (*SENTENCEPIECE_FILES, WORDPIECE_FILE)  # than GPT-2's. Only some classes use them as they are.
VOCABULARY_FILES = ("tokenizer.json", *MERGES_OF, *OTHER_KINDS, CHARACTER_TABLE)
# transformers' classes, by how their names start.
LIKE_GPT2 = ("GPT2", "GPTNeoX", "CodeGen", "PreTrained", "TokenizersBackend", "Auto")
_UNTELLING = ("GPT2Tokenizer", "PreTrained", "TokenizersBackend", "Auto")  # a GPT-2's config may keep these
LIKE_T5 = ("T5Tokenizer", "MT5Tokenizer", "GPTSw3", "LlamaTokenizer", "Reformer", "BertGeneration", "SentencePiece")
_LIKE_BERT = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer")


def vocabulary_file(folder: Folder) -> str | None:
    """The name of the file to read, or None if there is none of a kind that launch reads."""
    first = folder.first_of(*VOCABULARY_FILES)
    if first in (None, "tokenizer.json") or not (other := folder.first_of(*OTHER_KINDS)):
        return first
    kind = stated_class(folder)
    if kind.startswith(LIKE_T5):
        return folder.first_of(*SENTENCEPIECE_FILES)
    if kind.startswith(_LIKE_BERT):
        return folder.first_of(WORDPIECE_FILE)
    if first in MERGES_OF:
        return first
    # fairseq's models, which have that name, number their tokens otherwise than the file does.
    is_plain = (not kind or kind.startswith(_UNTELLING)) and other != "sentencepiece.bpe.model"
    return other if is_plain else None


def stated_class(folder: Folder) -> str:
    """The `tokenizer_class` in a folder's configs, or the empty text."""
    for name, most_bytes in (("tokenizer_config.json", MOST_TOKENIZER_BYTES), ("config.json", MOST_CONFIG_BYTES)):
        if folder.first_of(name) and (kind := read_mapping(folder.file(name), most_bytes).get("tokenizer_class")):
            return str(kind)
    return ""

"""llm.c's model files: a header of sizes, then GPT-2's tensors with no names."""

import struct
from collections.abc import Iterator
from dataclasses import replace

import ml_dtypes
import numpy as np

from launcher.checkpoints.extent import stored_tensor
from launcher.checkpoints.formats.base import FileFormat
from launcher.checkpoints.formats.cursor import Cursor
from launcher.checkpoints.formats.damage import damage_explained, require
from launcher.checkpoints.formats.description import MOST_TOKENS, Description, TokenBytes
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles, parsed_once
from launcher.checkpoints.remote import AnyPath
from launcher.checkpoints.tensor import Tensor
from launcher.config.embedded import embedded_config
from launcher.config.fields import Config
from launcher.errors import InputError
from launcher.spec import ModelSpec

TOKENIZER_FILE = "gpt2_tokenizer.bin"
_MODEL_MAGIC = struct.pack("<i", 20240326)
_TOKENIZER_MAGIC = 20240328
_HEADER_WORDS = 256
_TYPES = {3: np.dtype(np.float32), 5: np.dtype(ml_dtypes.bfloat16)}  # by version
_SIZES = ("n_positions", "vocab_size", "n_layer", "n_head", "n_embd")


def recognises(_file: PinnedFile, start: bytes) -> bool:
    return start.startswith(_MODEL_MAGIC)


def describe(file: PinnedFile) -> Description:
    config, _, _ = _read_header(file)
    folder = file.path.absolute().parent
    for path in (folder / TOKENIZER_FILE, folder.parent / TOKENIZER_FILE):  # a log folder lies beside it
        if path.is_file():
            tokens = read_tokens(path)
            if len(tokens.tokens) == config.spec.vocab_size:
                return Description(config, tokens)
    return Description(config)


def read_tokens(path: AnyPath) -> TokenBytes:
    """The vocabulary in a gpt2_tokenizer.bin."""
    with damage_explained(path):
        file = PinnedFile(path)
        with file.open() as opened:
            cursor = Cursor(opened, file.size)
            magic, _version, count, *_ = cursor.numbers("i", _HEADER_WORDS)
            require(magic == _TOKENIZER_MAGIC, "it does not start as llm.c's tokenizers do")
            require(count <= MOST_TOKENS, f"it has over {MOST_TOKENS:,} tokens")
            return TokenBytes([cursor.read(cursor.number("B")) for _ in range(count)])


def read_headers(file: PinnedFile, _files: PinnedFiles) -> dict[str, Tensor]:
    config, dtype, padded_vocabulary = _read_header(file)
    require(padded_vocabulary >= config.spec.vocab_size, "its padded vocabulary is the smaller")
    tensors = {}
    position = 4 * _HEADER_WORDS
    for name, shape in _in_order(config.spec, padded_vocabulary):
        tensors[name] = stored_tensor(file, position, shape, dtype)
        position += tensors[name].nbytes
    require(position == file.size, f"its header promises {position:,} bytes, and it has {file.size:,}")
    tensors["wte.weight"] = tensors["wte.weight"][: config.spec.vocab_size]  # llm.c's softmax leaves the padding out
    return tensors


@parsed_once
def _read_header(file: PinnedFile) -> tuple[Config, np.dtype, int]:
    """The config, the weights' type, and the embedding's number of rows."""
    with file.open() as opened:
        _, version, *sizes, padded_vocabulary = Cursor(opened, file.size).numbers("i", 3 + len(_SIZES))
    if version not in _TYPES:
        raise InputError(
            f"{file} is an llm.c model of version {version}, and launch reads 3 (float32) and 5 (bfloat16). Write it "
            "again with today's llm.c."
        )
    config = embedded_config(file.path, "llm.c", dict(zip(_SIZES, sizes, strict=True)), model_type="gpt2")
    return replace(config, implies_gpt2_tokens=True), _TYPES[version], padded_vocabulary


def _in_order(spec: ModelSpec, padded_vocabulary: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each tensor's name and shape, as they follow in the file. Matrices are [outputs, inputs]."""
    width = spec.width
    yield "wte.weight", (padded_vocabulary, width)
    yield "wpe.weight", (spec.context, width)
    weight_shapes = {
        "ln_1": (width,),
        "attn.c_attn": (3 * width, width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (4 * width, width),
        "mlp.c_proj": (width, 4 * width),
    }
    for module, shape in weight_shapes.items():
        for layer in range(spec.layers):
            yield f"h.{layer}.{module}.weight", shape
        for layer in range(spec.layers):
            yield f"h.{layer}.{module}.bias", shape[:1]
    yield "ln_f.weight", (width,)
    yield "ln_f.bias", (width,)


FORMAT = FileFormat(recognises, read_headers, suffixes=(".bin",), describe=describe)

"""The files of ggml's GPT-2 and GPT-J examples and of GPT4All-J, from before GGUF."""

import re
import struct
from dataclasses import dataclass
from typing import Any

from launcher.checkpoints.formats.base import FileFormat
from launcher.checkpoints.formats.cursor import Cursor
from launcher.checkpoints.formats.damage import require, require_few
from launcher.checkpoints.formats.description import MOST_TOKEN_BYTES, MOST_TOKENS, Description, TokenBytes
from launcher.checkpoints.formats.ggml_blocks import ggml_tensor
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles, parsed_once
from launcher.checkpoints.tensor import Tensor
from launcher.config.embedded import embedded_config
from launcher.errors import InputError

_MAGIC = b"lmgg"
_SIZES = ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")
_GPT2_MATRIX = re.compile(r"(model/h\d+)/(attn/c_attn|attn/c_proj|mlp/c_fc|mlp/c_proj)/w")


@dataclass(frozen=True)
class _Header:
    config: dict[str, Any]  # by transformers' keys
    version: int  # of the quantisation
    tokens: list[bytes]
    size: int


def recognises(_file: PinnedFile, start: bytes) -> bool:
    return start.startswith(_MAGIC)


def describe(file: PinnedFile) -> Description:
    header = _header_of(file)
    return Description(embedded_config(file.path, "ggml", header.config), TokenBytes(header.tokens))


def read_headers(file: PinnedFile, _files: PinnedFiles) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    header = _header_of(file)
    with file.open() as opened:
        opened.seek(header.size)
        cursor = Cursor(opened, file.size)
        while not cursor.is_at_end:
            rank, name_length, kind = cursor.numbers("i", 3)
            require(1 <= rank <= 4, "a tensor's axes are wrong")
            shape = cursor.numbers("i", rank)[::-1]
            name = cursor.read(name_length).decode()
            require(name not in tensors, "it has one tensor twice")
            tensors[name], length = ggml_tensor(file, cursor.position, shape, kind, header.version)
            cursor.skip(length)
            require_few(len(tensors))
    if header.config["model_type"] == "gpt2":
        return _as_openai(tensors)
    _refuse_transposed(file, tensors)
    return tensors


@parsed_once
def _header_of(file: PinnedFile) -> _Header:
    with file.open() as opened:
        return _read_header(file, Cursor(opened, file.size))


def _read_header(file: PinnedFile, cursor: Cursor) -> _Header:
    """Nothing names the family. GPT-J has one more size, so the token count, which repeats V, comes a word later."""
    cursor.read(len(_MAGIC))
    config: dict[str, Any] = dict(zip(_SIZES, cursor.numbers("i", len(_SIZES)), strict=True))
    count = config["vocab_size"]
    require(0 < count <= MOST_TOKENS, f"it has no tokens, or over {MOST_TOKENS:,}")
    first, second = cursor.numbers("i", 2)
    (third,) = struct.unpack("<i", cursor.peek(4))
    if third == count:  # in GPT-2 this is the first token's length, which is less than any vocabulary's size
        cursor.read(4)
        config |= {"model_type": "gptj", "rotary_dim": first}
        file_type = second
    elif second == count:
        config |= {"model_type": "gpt2"}
        file_type = first
    else:
        raise InputError(
            f"{file} is a GGML file, but its header is neither GPT-2's nor GPT-J's, the two that launch reads. Use the "
            "checkpoint that it came from."
        )
    tokens = []
    for _ in range(count):
        length = cursor.number("i")
        require(length <= MOST_TOKEN_BYTES, f"a token is over {MOST_TOKEN_BYTES:,} bytes")
        tokens.append(cursor.read(length))
    return _Header(config, file_type // 1000, tokens, cursor.position)


def _as_openai(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """GPT-2's tensors with every block's matrices as [inputs, outputs].

    The converters differ in which they transpose. All treat the square attn/c_proj as they do c_attn.
    """
    tensors = {}
    for name, tensor in stored.items():
        is_transposed = False
        if matrix := _GPT2_MATRIX.fullmatch(name):
            block, module = matrix.groups()
            judge = stored.get(f"{block}/attn/c_attn/w", tensor) if module == "attn/c_proj" else tensor
            is_tall = judge.shape[0] > judge.shape[-1]
            is_transposed = not is_tall if module == "mlp/c_proj" else is_tall
        full_name = "model/lm_head/w" if name == "model/lm_head" else name
        tensors[full_name] = tensor.transposed() if is_transposed else tensor
    return tensors


def _refuse_transposed(file: PinnedFile, tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        is_wide = tensor.shape[0] < tensor.shape[-1]
        is_tall = tensor.shape[0] > tensor.shape[-1]
        if (name.endswith("fc_in.weight") and is_wide) or (name.endswith("fc_out.weight") and is_tall):
            raise InputError(
                f"{file} has {name} transposed, as ggml's earliest GPT-J files do, and nothing says which of its "
                "square matrices are too. Use the checkpoint that it came from, or convert that again."
            )


FORMAT = FileFormat(recognises, read_headers, suffixes=(".bin", ".ggml"), describe=describe)

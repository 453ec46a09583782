"""The tensors of GGML and GGUF files: floats, or rows of quantised blocks that become float32 as they are read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import prod

import ml_dtypes
import numpy as np

from launcher.checkpoints.extent import stored_tensor
from launcher.checkpoints.formats.damage import require, require_counts
from launcher.checkpoints.pinned import PinnedFile
from launcher.checkpoints.tensor import Box, Tensor, sliceable
from launcher.errors import InputError
from launcher.util.sizes import ceil_div

CURRENT_VERSION = 2  # of the quantisation, since 20 May 2023
_FLOATS = {0: np.dtype(np.float32), 1: np.dtype(np.float16), 30: np.dtype(ml_dtypes.bfloat16)}
_Q4_0 = 2
_Q4_1 = 3
_Q8_0 = 8
_OLD_BLOCK_BYTES = {_Q4_0: 20, _Q4_1: 24, _Q8_0: 36}


@dataclass(frozen=True)
class _Blocks:
    values: int  # in one block
    nbytes: int  # of one block
    dequantise: Callable[[np.ndarray], np.ndarray]  # from [blocks, nbytes] to [blocks, values]


def ggml_tensor(
    file: PinnedFile, offset: int, shape: Sequence[int], kind: int, version: int = CURRENT_VERSION
) -> tuple[Tensor, int]:
    """The tensor of one of ggml's types at an offset, and how many bytes it takes there."""
    require_counts(offset, *shape)
    require(all(shape), "a tensor is empty")
    if kind in _FLOATS:
        tensor = stored_tensor(file, offset, shape, _FLOATS[kind])
        return tensor, tensor.nbytes
    blocks = _current_blocks(kind) if version == CURRENT_VERSION else _old_blocks(kind, version)
    if blocks is None:
        raise InputError(
            f"{file} has a tensor of ggml's type {kind}, in version {version} of its quantisation, which launch does "
            "not read. Use the model's float16, q8_0, q4_0 or q4_1 file."
        )
    *outer, row = shape
    require(row % blocks.values == 0, "a row is not a whole number of blocks")
    stored = stored_tensor(file, offset, (*outer, row // blocks.values, blocks.nbytes), np.uint8)

    def read(box: Box) -> np.ndarray:
        columns = box[-1]
        first = columns.start // blocks.values
        stop = ceil_div(columns.stop, blocks.values)
        content = stored[(*box[:-1], slice(first, stop))].read()
        with np.errstate(all="ignore"):  # a run reports weights that are not finite
            values = blocks.dequantise(np.ascontiguousarray(content).reshape(-1, blocks.nbytes))
        rows = values.reshape(*content.shape[:-2], -1)
        skipped = first * blocks.values
        return rows[..., columns.start - skipped : columns.stop - skipped]

    bits = 8 * (blocks.nbytes - 2) // blocks.values  # about: some types have more than one scale
    if kind in _OLD_BLOCK_BYTES:
        bits = 8 if kind == _Q8_0 else 4
    return sliceable(file.path, shape, np.float32, read, quantized_bits=bits), prod(stored.shape)


@cache
def _current_blocks(kind: int) -> _Blocks | None:
    import gguf

    try:
        quantisation = gguf.GGMLQuantizationType(kind)
        values, nbytes = gguf.GGML_QUANT_SIZES[quantisation]
        gguf.dequantize(np.zeros((1, nbytes), np.uint8), quantisation)
    except (ValueError, NotImplementedError):
        return None
    return _Blocks(values, nbytes, partial(gguf.dequantize, qtype=quantisation))


def _old_blocks(kind: int, version: int) -> _Blocks | None:
    """The blocks of before 20 May 2023, which the gguf library does not know. Their scales are float32."""
    if kind not in _OLD_BLOCK_BYTES or version not in (0, 1):
        return None
    return _Blocks(32, _OLD_BLOCK_BYTES[kind], partial(_dequantise_old, kind=kind, version=version))


def _dequantise_old(blocks: np.ndarray, kind: int, version: int) -> np.ndarray:
    scales = blocks[:, :4].view("<f4")
    if kind == _Q8_0:
        return np.asarray(scales * blocks[:, 4:].view(np.int8))
    packed = blocks[:, -16:]
    # A byte holds two neighbours in version 0, and values j and j + 16 in version 1.
    pairs = np.stack([packed & 15, packed >> 4], axis=2 if version == 0 else 1)
    nibbles = pairs.reshape(-1, 32).view(np.int8)
    if kind == _Q4_0:
        return np.asarray(scales * (nibbles - 8))
    minimums = blocks[:, 4:8].view("<f4")
    return np.asarray(scales * nibbles + minimums)

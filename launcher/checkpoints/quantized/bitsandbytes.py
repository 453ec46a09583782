"""bitsandbytes' int8, NF4 and FP4, as transformers saves them. Every matrix is [outputs, inputs]."""

import json
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from launcher.checkpoints.computed import in_runs
from launcher.checkpoints.quantized.blockwise import blockwise, repeated
from launcher.checkpoints.quantized.parts import Parts
from launcher.checkpoints.tensor import FLOAT_TYPES, Box, Piece, Tensor, sliceable
from launcher.config.fields import Fields
from launcher.errors import InputError
from launcher.util.sizes import ceil_div

NF4_STATE = "weight.quant_state.bitsandbytes__nf4"
FP4_STATE = "weight.quant_state.bitsandbytes__fp4"
_MOST_STATE_BYTES = 4096
_LARGEST_BLOCK = 65536


class _State(NamedTuple):
    shape: tuple[int, int]
    block: int
    nested_block: int | None  # under double quantisation, where the scales are quantised too
    nested_offset: float


def read_int8(parts: Parts) -> Tensor:
    integers = parts.take("weight", ("int8",), (None, None))
    scales = parts.take("SCB", FLOAT_TYPES, integers.shape[:1])
    if parts.has("weight_format") and parts.take("weight_format", ("uint8",), ()).read() != 0:
        parts.refuse("its weight_format is a GPU's tiling, and launch reads only plain rows")

    def fetch(box: Box) -> Iterable[Piece]:
        values = integers[box].read()
        steps = scales[box[0]].read().astype(np.float32) / 127
        return in_runs(values, values.shape, lambda run, out: np.multiply(values[run], steps[run, None], out=out))

    return Tensor(integers.file, integers.shape, np.dtype(np.float32), fetch, quantized_bits=8)


def read_4bit(parts: Parts) -> Tensor:
    state = _read_state(parts)
    count = state.shape[0] * state.shape[1]
    codes = parts.take("weight", ("uint8", *FLOAT_TYPES), (None, 1))  # FSDP needs the bytes labelled as floats
    if codes.nbytes != ceil_div(count, 2):
        parts.refuse(f"its weight has {codes.nbytes:,} bytes for the shape {list(state.shape)}")
    table = parts.take("weight.quant_map", FLOAT_TYPES, (16,))
    scales = _scales(parts, state, ceil_div(count, state.block))
    return blockwise(codes, table, scales, state.block, state.shape)


def _scales(parts: Parts, state: _State, count: int) -> Tensor:
    block = state.nested_block
    if block is None:
        return parts.take("weight.absmax", FLOAT_TYPES, (count,))
    codes = parts.take("weight.absmax", ("uint8",), (count,))
    table = parts.take("weight.nested_quant_map", FLOAT_TYPES, (256,))
    nested = parts.take("weight.nested_absmax", FLOAT_TYPES, (ceil_div(count, block),))

    def read(box: Box) -> np.ndarray:
        (own,) = box
        values = table.read().astype(np.float32)[codes[own].read()]
        factors = repeated(nested.read().astype(np.float32), block, own.start, own.stop)
        with np.errstate(all="ignore"):
            scales: np.ndarray = values * factors + np.float32(state.nested_offset)
        return scales

    return sliceable(codes.file, (count,), np.float32, read)


def _read_state(parts: Parts) -> _State:
    stored = parts.take(NF4_STATE if parts.has(NF4_STATE) else FP4_STATE, ("uint8",), (None,))
    if stored.nbytes > _MOST_STATE_BYTES:
        parts.refuse(f"its quant_state is over {_MOST_STATE_BYTES:,} bytes")
    content = stored.read().tobytes()
    try:
        return _parse_state(Fields(dict(json.loads(content))))
    except InputError as error:
        parts.refuse(f"in its quant_state {error}".rstrip("."))  # it names no option
    except (ValueError, TypeError, RecursionError):
        parts.refuse("its quant_state is not a JSON object")


def _parse_state(fields: Fields) -> _State:
    sizes = fields.values.get("shape")
    if not (isinstance(sizes, list) and len(sizes) == 2):
        fields.refuse("shape", "a matrix's two sizes")
    rows, columns = (Fields({"shape": size}).integer("shape") for size in sizes)
    block = fields.integer("blocksize", most=_LARGEST_BLOCK)
    if "nested_blocksize" not in fields.values:
        return _State((rows, columns), block, None, 0)
    nested_block = fields.integer("nested_blocksize", most=_LARGEST_BLOCK)
    return _State((rows, columns), block, nested_block, fields.number("nested_offset"))

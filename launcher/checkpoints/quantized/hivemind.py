"""hivemind's 8-bit GPT-J, and the adapters that its notebook trains."""

import math

from launcher.checkpoints.computed import plus_product
from launcher.checkpoints.quantized.blockwise import blockwise
from launcher.checkpoints.quantized.parts import Parts
from launcher.checkpoints.tensor import FLOAT_TYPES, Tensor
from launcher.util.sizes import ceil_div

_BLOCK = 4096


def read_matrix(parts: Parts) -> Tensor:
    codes = parts.take("weight", ("uint8",), (None, None))
    scales = parts.take("absmax", FLOAT_TYPES, (ceil_div(math.prod(codes.shape), _BLOCK),))
    table = parts.take("code", FLOAT_TYPES, (256,))
    matrix = blockwise(codes, table, scales, _BLOCK, codes.shape)
    return _adapted(matrix, parts) if parts.has("adapter.0.weight") else matrix


def _adapted(matrix: Tensor, parts: Parts) -> Tensor:
    rows, columns = matrix.shape
    second_name = "adapter.2.weight" if parts.has("adapter.2.weight") else "adapter.1.weight"  # after a dropout
    if parts.module.endswith("wte"):
        first = parts.take("adapter.0.weight", FLOAT_TYPES, (rows, None))
        second = parts.take(second_name, FLOAT_TYPES, (columns, first.shape[1]))
        return plus_product(matrix, first, second.transposed(), 1)
    first = parts.take("adapter.0.weight", FLOAT_TYPES, (None, columns))
    second = parts.take(second_name, FLOAT_TYPES, (rows, first.shape[0]))
    return plus_product(matrix, second, first, 1)

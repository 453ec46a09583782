"""The operations behind the transformer: XLA's for accelerators, and Numba's for the CPU.

`num_tokens` is an int32 [1] count of the leading rows that matter. Results for the other rows are undefined.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array

from launcher.model.batch import Batch
from launcher.model.kv_cache import LayerCache
from launcher.model.weights import LayerNorm, Linear
from launcher.spec import Activation
from launcher.storage import Storage

Pieces = Iterable[tuple[tuple[int, ...], np.ndarray]]  # each with its first row and column
ACTIVATIONS: dict[Activation | None, Callable[[Array], Array]] = {
    None: lambda x: x,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "gelu_erf": partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


class Kernels(Protocol):
    spare_rows: int  # a step of up to this many rows costs far less than as many steps
    # Whether their work follows counts on the device, where loops and branches are cheap. If not, the host picks each
    # step's sizes, and padding costs as much as real rows.
    is_dynamic: bool
    operand_type: str  # of the inputs that meet floating weights
    cache_type: str
    native_types: tuple[str, ...]  # the 16-bit types of weights that they multiply as they lie
    loading_threads: int  # for NumPy's share of loading; 1 where the kernels bring workers of their own
    identity: str  # all about the kernels that a compiled program depends on
    layout: str  # all about the kernels that loaded weights depend on, beside our source

    def padded_outputs(self, outputs: int) -> int:
        """The length of the bias that goes with a matrix of this many outputs."""

    def prepare(self, storage: Storage) -> None:
        """Gets ready to multiply by matrices of this storage that these kernels did not pack."""

    def pack(self, pieces: Pieces, inputs: int, outputs: int, dtype: np.dtype, kept: bool = True) -> np.ndarray:
        """The matrix [inputs, outputs] that has these pieces, and zeros elsewhere. One not `kept` is soon freed."""

    def pack_integers(self, integers: np.ndarray, scales: np.ndarray, storage: Storage) -> Any:
        """The arrays that hold int8 [groups, group, outputs] and their bfloat16 scales [groups, outputs]."""

    def read_columns(self, layer: Linear, columns: np.ndarray) -> np.ndarray:
        """Some columns of a matrix on the host, as float32 [inputs, len(columns)]."""

    def quantize(self, layer: Linear, storage: Storage, means: np.ndarray, factors: np.ndarray) -> Any:
        """The arrays that hold the integers nearest to (weight - means) * factors. Both are float32 [inputs]."""

    def empty_cache(self, pages: int, heads: int, head_dim: int) -> LayerCache:
        """A pool of pages whose contents are undefined."""

    def look_up(self, table: Linear, columns: Array) -> Array:
        """A table's columns as float32 [len(columns), inputs]."""

    def normalize(self, x: Array, norm: LayerNorm, epsilon: float, num_tokens: Array) -> Array: ...

    def linear(
        self,
        x: Array,
        layer: Linear,
        num_tokens: Array,
        activation: Activation | None = None,
        residual: Array | None = None,
    ) -> Array:
        """activation(layer(x)) + residual, in float32. A residual may have a single column."""

    def attention_metadata(self, batch: Batch, block_table: Array, window: int) -> Any:
        """What `attend` needs to know of a step, worked out once for all the layers of one kind."""

    def attend(self, qkv: Array, cache: LayerCache, metadata: Any, scale: float) -> tuple[Array, LayerCache]:
        """Stores the keys and values of qkv [rows, 3, heads, head_dim], and returns [rows, heads * head_dim]."""

    def map_rows(self, function: Callable[..., Any], num_tokens: Array, *rows: Any) -> Any:
        """`function` of each row of the arguments, stacked."""

"""The CPU kernels as JAX operations. The order of operands here is the order that each kernel reads."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from launcher.mesh.shapes import round_up
from launcher.model.arrays import Batch, LayerCache, Linear, Norm
from launcher.model.kernels import ACTIVATIONS, Pieces
from launcher.model.kernels.cpu.arena import Arena
from launcher.model.kernels.cpu.native import NativeCode
from launcher.model.kernels.cpu.target import BLOCK, LANES, PANEL, TILE_ROWS
from launcher.spec import Activation

_FFI_TARGET = "launch_cpu"


@functools.cache
def _native_code() -> NativeCode:
    code = NativeCode()
    jax.ffi.register_ffi_target(_FFI_TARGET, jax.ffi.pycapsule(code.handler), platform="cpu")
    return code


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


class CpuKernels:
    def __init__(self) -> None:
        self._code = _native_code()
        self._arena = Arena()
        for kernel in ("pack", "normalize", "attend"):  # now, so that no compiling interrupts the first answer
            self._code.kernel_index(kernel)

    def padded_outputs(self, outputs: int) -> int:
        return round_up(outputs, BLOCK)

    def lay_out(self, pieces: Pieces, inputs: int, outputs: int, dtype: np.dtype) -> np.ndarray:
        self._code.kernel_index(f"linear_{dtype}")
        packed = self._arena.zeros((self.padded_outputs(outputs) // PANEL, inputs, PANEL), dtype)
        for (row, column), values in pieces:
            assert values.dtype == dtype and row + len(values) <= inputs and column + values.shape[1] <= outputs
            source, first_row = (values.ctypes.data, *values.strides, *values.shape), packed[0, row].ctypes.data
            panels = round_up(column % PANEL + values.shape[1], PANEL) // PANEL
            self._code.run("pack", (*source, first_row, inputs, column, dtype.itemsize, dtype == jnp.bfloat16), panels)
        return packed

    def cache_shapes(self, length: int, head_dim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (length // PANEL, head_dim, PANEL), (self.padded_outputs(head_dim) // PANEL, length, PANEL)

    def look_up(self, table: Linear, columns: Array) -> Array:
        weight, place = table.weight, columns % PANEL
        if weight.dtype == jnp.bfloat16:
            place = 2 * (place % LANES) + place // LANES
        # Gathered as integers: XLA would widen a whole 16-bit table first.
        bits = jax.lax.bitcast_convert_type(weight, f"uint{8 * weight.dtype.itemsize}")
        return jax.lax.bitcast_convert_type(bits[columns // PANEL, :, place], weight.dtype).astype(jnp.float32)

    def normalize(self, x: Array, norm: Norm, epsilon: float, live: Array) -> Array:
        operands = (np.float32(epsilon), x, norm.gain, norm.bias)
        return self._call("normalize", live, [x.shape[1]], operands, [_floats(*x.shape)])[0]

    def linear(
        self, x: Array, layer: Linear, live: Array, activation: Activation | None = None, residual: Array | None = None
    ) -> Array:
        if activation not in (None, "gelu_tanh"):  # the only one that a released model uses
            y = ACTIVATIONS[activation](self.linear(x, layer, live))
            return y if residual is None else y + residual
        (rows, inputs), outputs = x.shape, len(layer.bias)
        if residual is not None and outputs > layer.outputs:
            residual = jnp.pad(residual, ((0, 0), (0, outputs - layer.outputs)))
        (y,) = self._call(
            f"linear_{layer.weight.dtype}",
            np.array([outputs // BLOCK], np.int32),
            [inputs, outputs, activation is not None, residual is not None],
            (live, x, layer.weight, layer.bias, *(x if each is None else each for each in (layer.scale, residual))),
            [_floats(rows, outputs)],
        )
        return y[:, : layer.outputs]

    def attend(
        self, qkv: Array, cache: LayerCache, batch: Batch, window: int, scale: float
    ) -> tuple[Array, LayerCache]:
        rows, _, heads, head_dim = qkv.shape
        length, padded_dim = cache.values.shape[3], self.padded_outputs(head_dim)
        scratch_width = padded_dim + min(length, window) + 4 * BLOCK
        mixed, keys, values, _ = self._call(
            "attend",
            batch.runs * heads,
            [heads, head_dim, padded_dim, length, window, scratch_width],
            (np.float32(scale), qkv, batch.run_starts, batch.slots, batch.positions, cache.keys, cache.values),
            [
                _floats(rows, heads * head_dim),
                _floats(*cache.keys.shape),
                _floats(*cache.values.shape),
                _floats(self._code.threads, TILE_ROWS, scratch_width),
            ],
            input_output_aliases={7: 1, 8: 2},
        )
        return mixed, LayerCache(keys, values)

    def map_rows(self, function: Callable[..., Any], live: Array, *rows: Any) -> Any:
        """A loop: it skips padding, keeps a row in cache, and gives a row the same code in any batch."""
        if len(rows[0]) == 1:  # XLA would compile a lone row another way, which rounds its sums differently
            doubled = jax.tree.map(lambda array: jnp.concatenate([array, array]), rows)
            return jax.tree.map(lambda array: array[:1], self.map_rows(function, live, *doubled))
        results = jax.eval_shape(jax.vmap(function), *rows)

        def fill_row(index: Array, results: Any) -> Any:
            result = function(*jax.tree.map(lambda array: array[index], rows))
            return jax.tree.map(lambda array, value: array.at[index].set(value), results, result)

        return jax.lax.fori_loop(0, live[0], fill_row, jax.tree.map(jnp.zeros_like, results))

    def _call(
        self,
        kernel: str,
        items: Array | np.ndarray,
        sizes: Sequence[int],
        operands: Sequence[Any],
        results: Sequence[jax.ShapeDtypeStruct],
        **options: Any,
    ) -> Sequence[Array]:
        header = np.array([self._code.kernel_index(kernel), *sizes], np.int32)
        outputs: Sequence[Array] = jax.ffi.ffi_call(_FFI_TARGET, results, **options)(items, header, *operands)
        return outputs

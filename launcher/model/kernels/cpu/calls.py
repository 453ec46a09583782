"""The CPU kernels as JAX operations. The order of operands here is the order that each kernel reads."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from launcher.model.batch import Batch
from launcher.model.kernels import ACTIVATIONS, Pieces
from launcher.model.kernels.cpu.arena import Arena
from launcher.model.kernels.cpu.native import NativeCode
from launcher.model.kernels.cpu.target import BLOCK, LANES, PANEL, TILE_ROWS, panel_bytes
from launcher.model.kv_cache import LayerCache
from launcher.model.weights import LayerNorm, Linear
from launcher.spec import Activation
from launcher.storage import Storage
from launcher.util.sizes import round_up

_FFI_TARGET = "launch_cpu"


@functools.cache
def _start_native_code() -> NativeCode:
    code = NativeCode()
    jax.ffi.register_ffi_target(_FFI_TARGET, jax.ffi.pycapsule(code.handler), platform="cpu")
    return code


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _look_up_integers(weight: Array, storage: Storage, panel: Array, place: Array) -> Array:
    per_word, panel, place = 32 // storage.bits, panel[:, None], place[:, None]
    steps = storage.group // per_word
    words = weight[panel, :, place + PANEL * np.arange(steps)].swapaxes(1, 2)  # [columns, groups, steps]
    half, pair = np.arange(per_word) % 2, np.arange(per_word) // 2
    whole = (words[..., None] >> (16 * half)) << (32 - storage.bits * (pair + 1)) >> 16
    scale_bits = weight[panel[:, 0], :, PANEL * steps + place[:, 0] % LANES] >> (16 * (place // LANES)) << 16
    return (whole * jax.lax.bitcast_convert_type(scale_bits, jnp.float32)[..., None, None]).reshape(len(panel), -1)


class CpuKernels:
    spare_rows, cache_type = 16, "float32"

    def __init__(self, threads: int) -> None:
        self._code = _start_native_code()
        self._code.start_workers(threads)
        self._arena = Arena()
        self.identity = f"{self._code.threads} threads, {LANES} lanes"
        for kernel in ("pack", "normalize", "zeros", "attend"):  # now, so that no compiling interrupts the first answer
            self._code.kernel_index(kernel)

    def padded_outputs(self, outputs: int) -> int:
        return round_up(outputs, BLOCK)

    def lay_out(self, pieces: Pieces, inputs: int, outputs: int, dtype: np.dtype, kept: bool = True) -> np.ndarray:
        if kept:
            self._code.kernel_index(f"linear_{dtype}")
        packed = (self._arena if kept else Arena()).zeros((self.padded_outputs(outputs) // PANEL, inputs, PANEL), dtype)
        for (row, column), values in pieces:
            assert values.dtype == dtype and row + len(values) <= inputs and column + values.shape[1] <= outputs
            source, first_row = (values.ctypes.data, *values.strides, *values.shape), packed[0, row].ctypes.data
            panels = round_up(column % PANEL + values.shape[1], PANEL) // PANEL
            self._code.run("pack", (*source, first_row, inputs, column, dtype.itemsize, dtype == jnp.bfloat16), panels)
        return packed.view(f"uint{8 * dtype.itemsize}")  # or XLA would widen a 16-bit matrix that passes through a loop

    def some_columns(self, layer: Linear, count: int) -> np.ndarray:
        return np.hstack(list(layer.weight[:: -(-layer.outputs // count)])).view(layer.storage.name)

    def quantize(self, layer: Linear, storage: Storage, centre: np.ndarray, factor: np.ndarray) -> np.ndarray:
        for kernel in ("narrow", f"linear_{storage.name}"):
            self._code.kernel_index(kernel)
        panels, inputs, _ = layer.weight.shape
        groups, words = storage.padded_inputs(inputs) // storage.group, panel_bytes(storage, storage.group) // 4
        packed = self._arena.zeros((panels, groups, words), np.dtype(np.int32))
        job = layer.weight.ctypes.data, packed.ctypes.data, inputs, centre.ctypes.data, factor.ctypes.data
        self._code.run(f"{layer.storage.name}_to_{storage.name}", job, panels)
        return packed

    def empty_cache(self, slots: int, heads: int, length: int, head_dim: int) -> LayerCache:
        def zeros(*shape: int) -> Array:
            rows, result = np.array([slots * heads], np.int32), _floats(slots, heads, *shape)
            # As a pure call, XLA would make one array and copy it.
            return self._call("zeros", rows, [math.prod(shape)], [], [result], has_side_effect=True)[0]

        panels = self.padded_outputs(head_dim) // PANEL
        return LayerCache(zeros(length // PANEL, head_dim, PANEL), zeros(panels, length, PANEL))

    def look_up(self, table: Linear, columns: Array) -> Array:
        weight, (panel, place) = table.weight, jnp.divmod(columns, PANEL)
        if table.storage.group:
            return _look_up_integers(weight, table.storage, panel, place)
        if table.storage.name == "bfloat16":
            place = 2 * (place % LANES) + place // LANES
        return jax.lax.bitcast_convert_type(weight[panel, :, place], table.storage.name).astype(jnp.float32)

    def normalize(self, x: Array, norm: LayerNorm, epsilon: float, num_tokens: Array) -> Array:
        operands = (np.float32(epsilon), x, norm.gain, norm.bias)
        return self._call("normalize", num_tokens, [x.shape[1]], operands, [_floats(*x.shape)])[0]

    def linear(
        self,
        x: Array,
        layer: Linear,
        num_tokens: Array,
        activation: Activation | None = None,
        residual: Array | None = None,
    ) -> Array:
        if activation not in (None, "gelu_tanh"):  # the only one that a released model uses
            y = ACTIVATIONS[activation](self.linear(x, layer, num_tokens))
            return y if residual is None else y + residual
        rows, inputs, x_scales = len(x), layer.storage.padded_inputs(x.shape[1]), x
        if layer.storage.group:
            results = [jax.ShapeDtypeStruct((rows, inputs), jnp.int16), _floats(rows)]
            x, x_scales = self._call("narrow", num_tokens, [x.shape[1], inputs], [x], results)
        y, _ = self._call(
            f"linear_{layer.storage.name}",
            np.array([len(layer.bias) // BLOCK], np.int32),
            [inputs, layer.outputs, activation is not None, 0 if residual is None else residual.shape[1], rows],
            (num_tokens, x, x_scales, layer.weight, layer.bias, x if residual is None else residual),
            [_floats(rows, layer.outputs), _floats(self._code.threads, rows, BLOCK)],
        )
        return y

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
            (np.float32(scale), qkv, batch.query_start_loc, batch.slots, batch.positions, cache.keys, cache.values),
            [
                _floats(rows, heads * head_dim),
                _floats(*cache.keys.shape),
                _floats(*cache.values.shape),
                _floats(self._code.threads, TILE_ROWS, scratch_width),
            ],
            input_output_aliases={7: 1, 8: 2},
        )
        return mixed, LayerCache(keys, values)

    def map_rows(self, function: Callable[..., Any], num_tokens: Array, *rows: Any) -> Any:
        """A loop: it skips padding, keeps a row in cache, and gives a row the same code in any batch."""
        results = jax.eval_shape(jax.vmap(function), *rows)

        def fill_row(index: Array, results: Any) -> Any:
            result = function(*jax.tree.map(lambda array: array[index], rows))
            return jax.tree.map(lambda array, value: array.at[index].set(value), results, result)

        return jax.lax.fori_loop(0, num_tokens[0], fill_row, jax.tree.map(jnp.zeros_like, results))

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

"""The CPU kernels as JAX operations."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import register_dataclass

from launcher.mesh.shapes import PAGE
from launcher.model.batch import Batch
from launcher.model.kernels import ACTIVATIONS, Pieces
from launcher.model.kernels.cpu import signatures
from launcher.model.kernels.cpu.arena import Arena
from launcher.model.kernels.cpu.native import NativeCode
from launcher.model.kernels.cpu.signatures import FIRST_BUFFER_WORD, Buffer, Signature
from launcher.model.kernels.cpu.target import BLOCK, LANES, PANEL
from launcher.model.kv_cache import LayerCache
from launcher.model.weights import LayerNorm, Linear
from launcher.spec import Activation
from launcher.storage import HALF_TYPES, STORAGES, Storage
from launcher.util.sizes import ceil_div, round_up

_FFI_TARGET = "launch_cpu"


@functools.cache
def _start_native_code() -> NativeCode:
    code = NativeCode()
    jax.ffi.register_ffi_target(_FFI_TARGET, jax.ffi.pycapsule(code.ffi_handler), platform="cpu")
    return code


@register_dataclass
@dataclass(frozen=True)
class AttentionMetadata:
    """The parts of a `Batch` that attention reads, for one kind of layer."""

    query_start_loc: Array
    num_seqs: Array
    positions: Array
    block_table: Array  # [max_seqs, pages_per_seq]
    window: int = field(metadata={"static": True})


class CpuKernels:
    """The `Kernels` that Numba compiled for this processor."""

    spare_rows = 16
    is_dynamic = True
    native_types: tuple[str, ...] = HALF_TYPES
    loading_threads = 1
    layout = f"cpu, {LANES} lanes"

    def __init__(self, threads: int, precision: str = "auto") -> None:
        self._code = _start_native_code()
        self._code.start_workers(threads)
        self._arena = Arena()
        self._cache_storage = signatures.FLOAT_CACHE if precision == "auto" else signatures.INTEGER_CACHE
        self._attend = signatures.attend(self._cache_storage)
        self.cache_type = self._cache_storage.name
        self.identity = f"{self._code.threads} threads, {LANES} lanes, {self.cache_type} cache"
        # Kernels load before their first call, so that no compiling interrupts the first answer.
        for signature in (signatures.NORMALIZE, signatures.allocate(self._cache_storage), self._attend):
            self._code.load(signature)

    def padded_outputs(self, outputs: int) -> int:
        return round_up(outputs, BLOCK)

    def pack(self, pieces: Pieces, inputs: int, outputs: int, dtype: np.dtype, kept: bool = True) -> np.ndarray:
        storage = STORAGES[dtype.name]
        if kept:
            self._code.load(signatures.linear(storage))
        signature = signatures.pack(storage)
        matrix = {"panels": self.padded_outputs(outputs) // PANEL, "inputs": inputs}
        packed = _allocate(self._arena if kept else Arena(), signature.outputs["packed"], matrix)
        for (row, column), values in pieces:
            rows, columns = values.shape
            assert row + rows <= inputs and column + columns <= outputs
            piece = {"rows": rows, "columns": columns, "first_row": row, "first_column": column}
            strides = {"row_stride": values.strides[0], "column_stride": values.strides[1]}
            panels = ceil_div(column % PANEL + columns, PANEL)
            self._code.run(signature, panels, matrix | piece | strides, source=values, packed=packed)
        return packed

    def sample_columns(self, layer: Linear, count: int) -> np.ndarray:
        panels = layer.weight[:: ceil_div(layer.outputs, count)]
        return np.hstack(list(panels)).view(layer.storage.name)

    def quantize(self, layer: Linear, storage: Storage, means: np.ndarray, factors: np.ndarray) -> np.ndarray:
        self._code.load(signatures.QUANTIZE_ACTIVATIONS)
        self._code.load(signatures.linear(storage))
        signature = signatures.quantize(layer.storage, storage)
        panels, inputs, _ = layer.weight.shape
        sizes = {"panels": panels, "inputs": inputs, "groups": ceil_div(inputs, storage.group)}
        packed = _allocate(self._arena, signature.outputs["packed"], sizes)
        self._code.run(signature, panels, sizes, source=layer.weight, means=means, factors=factors, packed=packed)
        return packed

    def empty_cache(self, pages: int, heads: int, head_dim: int) -> LayerCache:
        sizes = {"pages": pages, "heads": heads, **self._cache_lines(head_dim)}
        keys = self._allocate(self._attend.outputs["keys"].shape_for(sizes))
        values = self._allocate(self._attend.outputs["values"].shape_for(sizes))
        return LayerCache(keys, values)

    def look_up(self, table: Linear, columns: Array) -> Array:
        panel, place = jnp.divmod(columns, PANEL)
        if table.storage.group:
            return _look_up_integers(table.weight, table.storage, panel, place)
        if table.storage.name == "bfloat16":
            place = 2 * (place % LANES) + place // LANES
        bits = table.weight[panel, :, place]
        return jax.lax.bitcast_convert_type(bits, table.storage.name).astype(jnp.float32)

    def normalize(self, x: Array, norm: LayerNorm, epsilon: float, num_tokens: Array) -> Array:
        rows, width = x.shape
        inputs = {"epsilon": np.float32(epsilon), "x": x, "scale": norm.scale, "bias": norm.bias}
        return self._call(signatures.NORMALIZE, num_tokens, {"rows": rows, "width": width}, inputs)["y"]

    def linear(
        self,
        x: Array,
        layer: Linear,
        num_tokens: Array,
        activation: Activation | None = None,
        residual: Array | None = None,
    ) -> Array:
        if activation not in signatures.FUSED_ACTIVATIONS:
            y = ACTIVATIONS[activation](self.linear(x, layer, num_tokens))
            return y if residual is None else y + residual
        rows = len(x)
        x_scales: Any = np.ones(rows, np.float32)
        if layer.storage.group:
            x, x_scales = self._quantize_activations(x, layer.storage, num_tokens)
        added = np.zeros((rows, 0), np.float32) if residual is None else residual
        assert added.shape[1] in (0, 1, layer.outputs)
        padded_outputs = self.padded_outputs(layer.outputs)
        sizes = {
            "rows": rows,
            "inputs": x.shape[1],
            "outputs": layer.outputs,
            "padded_outputs": padded_outputs,
            "panels": padded_outputs // PANEL,
            "groups": x.shape[1] // (layer.storage.group or 1),
            "residual_width": added.shape[1],
            "activation": signatures.FUSED_ACTIVATIONS.index(activation),
            "threads": self._code.threads,
        }
        inputs = {
            "num_tokens": num_tokens,
            "x": x,
            "x_scales": x_scales,
            "weight": layer.weight,
            "bias": layer.bias,
            "residual": added,
        }
        return self._call(signatures.linear(layer.storage), padded_outputs // BLOCK, sizes, inputs)["y"]

    def attention_metadata(self, batch: Batch, block_table: Array, window: int) -> AttentionMetadata:
        return AttentionMetadata(batch.query_start_loc, batch.num_seqs, batch.positions, block_table, window)

    def attend(
        self, qkv: Array, cache: LayerCache, metadata: AttentionMetadata, scale: float
    ) -> tuple[Array, LayerCache]:
        rows, _, heads, head_dim = qkv.shape
        max_seqs, pages_per_seq = metadata.block_table.shape
        padded_dim = self.padded_outputs(head_dim)
        sizes = {
            "rows": rows,
            "max_seqs": max_seqs,
            "boundaries": max_seqs + 1,
            "pages_per_seq": pages_per_seq,
            "pages": len(cache.keys),
            "window": metadata.window,
            "heads": heads,
            "head_dim": head_dim,
            "padded_dim": padded_dim,
            **self._cache_lines(head_dim),
            "threads": self._code.threads,
            "scratch_width": padded_dim + min(pages_per_seq * PAGE, metadata.window) + 4 * BLOCK,
        }
        inputs = {
            "scale": np.float32(scale),
            "qkv": qkv,
            "query_start_loc": metadata.query_start_loc,
            "positions": metadata.positions,
            "block_table": metadata.block_table,
            "old_keys": cache.keys,
            "old_values": cache.values,
        }
        outputs = self._call(self._attend, metadata.num_seqs * heads, sizes, inputs)
        return outputs["out"].reshape(rows, -1), LayerCache(outputs["keys"], outputs["values"])

    def map_rows(self, function: Callable[..., Any], num_tokens: Array, *rows: Any) -> Any:
        """A loop over the rows: it skips padding, keeps a row in cache, and gives a row the same code in any batch."""

        def fill_row(index: Array, results: Any) -> Any:
            result = function(*jax.tree.map(lambda array: array[index], rows))
            return jax.tree.map(lambda array, value: array.at[index].set(value), results, result)

        one = jax.eval_shape(function, *jax.tree.map(lambda array: array[0], rows))
        empty = jax.tree.map(lambda part: jnp.zeros((len(rows[0]), *part.shape), part.dtype), one)
        return jax.lax.fori_loop(0, num_tokens[0], fill_row, empty)

    def _cache_lines(self, head_dim: int) -> dict[str, int]:
        return {
            "key_lines": signatures.cache_lines(self._cache_storage, head_dim),
            "value_lines": signatures.cache_lines(self._cache_storage, self.padded_outputs(head_dim)),
        }

    def _allocate(self, shape: tuple[int, ...]) -> Array:
        storage = self._cache_storage
        sizes = {"rows": shape[0], "width": math.prod(shape[1:]), "item_bytes": storage.bits // 8}
        # As a pure call, XLA would make one array and copy it.
        return self._call(signatures.allocate(storage), 1, sizes, {}, has_side_effect=True)["y"].reshape(shape)

    def _quantize_activations(self, x: Array, storage: Storage, num_tokens: Array) -> tuple[Array, Array]:
        rows, inputs = x.shape
        sizes = {"rows": rows, "inputs": inputs, "padded_inputs": storage.padded_inputs(inputs)}
        outputs = self._call(signatures.QUANTIZE_ACTIVATIONS, num_tokens, sizes, {"x": x})
        return outputs["y"], outputs["scales"]

    def _call(
        self,
        signature: Signature,
        items: Array | int,
        sizes: Mapping[str, int],
        inputs: Mapping[str, Any],
        has_side_effect: bool = False,
    ) -> dict[str, Array]:
        """Checks the inputs against the signature, and has XLA call the kernel. The outputs come by name."""
        header = self._code.header(signature, sizes)
        operands = signature.ordered_arrays(signature.inputs, inputs, sizes)
        results = [jax.ShapeDtypeStruct(buffer.shape_for(sizes), buffer.dtype) for buffer in signature.outputs.values()]
        aliases = {
            FIRST_BUFFER_WORD + list(signature.inputs).index(source): list(signature.outputs).index(output)
            for output, source in signature.in_place.items()
        }
        call = jax.ffi.ffi_call(_FFI_TARGET, results, has_side_effect=has_side_effect, input_output_aliases=aliases)
        outputs = call(jnp.asarray(items, jnp.int32).reshape(1), header, *operands)
        return dict(zip(signature.outputs, outputs, strict=True))


def _allocate(arena: Arena, buffer: Buffer, sizes: Mapping[str, int]) -> np.ndarray:
    return arena.zeros(buffer.shape_for(sizes), np.dtype(buffer.dtype))


def _look_up_integers(weight: Array, storage: Storage, panel: Array, place: Array) -> Array:
    """Columns of a matrix that `source/quantize.py` packed, as float32 [columns, inputs]."""
    per_word = 32 // storage.bits
    steps = storage.group // per_word
    words = weight[panel[:, None], :, place[:, None] + PANEL * np.arange(steps)]
    words = words.swapaxes(1, 2)[..., None]  # [columns, groups, steps, 1]
    pair, half = np.divmod(np.arange(per_word), 2)
    integers = (words >> (16 * half)) << (32 - storage.bits * (pair + 1)) >> 16
    scale_words = weight[panel, :, PANEL * steps + place % LANES]
    scale_bits = scale_words >> (16 * (place[:, None] // LANES)) << 16
    scales = jax.lax.bitcast_convert_type(scale_bits, jnp.float32)
    values: Array = integers * scales[..., None, None]
    return values.reshape(len(panel), -1)

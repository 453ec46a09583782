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
from launcher.model.kernels.cpu import layout, signatures, target
from launcher.model.kernels.cpu.arena import Arena
from launcher.model.kernels.cpu.layout import Product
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
        self.operand_type = "bfloat16" if precision == "bfloat16" and target.multiplies_bfloat16() else "float32"
        self.cache_type = self._cache_storage.name
        self.identity = f"{self._code.threads} threads, {LANES} lanes, {self.cache_type} cache, {self.operand_type}"
        # Kernels load before their first call, so that no compiling interrupts the first answer.
        for signature in (signatures.NORMALIZE, signatures.allocate(self._cache_storage), self._attend):
            self._code.load(signature)

    def padded_outputs(self, outputs: int) -> int:
        return round_up(outputs, BLOCK)

    def prepare(self, storage: Storage) -> None:
        self._code.load(signatures.linear(self._product(storage)))

    def pack(self, pieces: Pieces, inputs: int, outputs: int, dtype: np.dtype, kept: bool = True) -> np.ndarray:
        storage = STORAGES[dtype.name]
        if kept:
            self.prepare(storage)
        signature = signatures.pack(storage)
        matrix = self._packed_sizes(storage, inputs, outputs)
        packed = _allocate(self._arena if kept else Arena(), signature.outputs["packed"], matrix)
        for (row, column), values in pieces:
            rows, columns = values.shape
            assert row + rows <= inputs and column + columns <= outputs
            piece = {"rows": rows, "columns": columns, "first_row": row, "first_column": column}
            strides = {"row_stride": values.strides[0], "column_stride": values.strides[1]}
            panels = ceil_div(column % PANEL + columns, PANEL)
            self._code.run(signature, panels, matrix | piece | strides, source=values, packed=packed)
        return packed

    def pack_integers(self, integers: np.ndarray, scales: np.ndarray, storage: Storage) -> np.ndarray:
        self.prepare(storage)
        groups, outputs = scales.shape
        sizes = self._packed_sizes(storage, groups * storage.group, outputs)
        packed = _allocate(self._arena, signatures.linear(self._product(storage)).inputs["weight"], sizes)
        layout.write_integers(packed, storage, integers, scales)
        return packed

    def read_columns(self, layer: Linear, columns: np.ndarray) -> np.ndarray:
        values: np.ndarray = layout.read_columns(np, layer.weight, layer.storage, columns)
        return values[:, : layer.inputs].T

    def quantize(self, layer: Linear, storage: Storage, means: np.ndarray, factors: np.ndarray) -> np.ndarray:
        self.prepare(storage)
        signature = signatures.quantize(layer.storage, storage)
        sizes = self._packed_sizes(storage, layer.inputs, layer.outputs)
        sizes |= {"inputs": layer.inputs, "source_runs": signatures.runs_of(layer.storage, layer.inputs)}
        packed = _allocate(self._arena, signature.outputs["packed"], sizes)
        arrays = {"source": layer.weight, "means": means, "factors": factors, "packed": packed}
        self._code.run(signature, sizes["panels"], sizes, **arrays)
        return packed

    def empty_cache(self, pages: int, heads: int, head_dim: int) -> LayerCache:
        sizes = {"pages": pages, "heads": heads, **self._cache_lines(head_dim)}
        keys = self._allocate(self._attend.outputs["keys"].shape_for(sizes))
        values = self._allocate(self._attend.outputs["values"].shape_for(sizes))
        return LayerCache(keys, values)

    def look_up(self, table: Linear, columns: Array) -> Array:
        values: Array = layout.read_columns(jnp, jnp.asarray(table.weight), table.storage, columns)
        return values[:, : table.inputs]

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
        rows, width = x.shape
        if width != layer.inputs:
            raise TypeError(f"the matrix takes {layer.inputs} inputs, but got {width}")
        product = self._product(layer.storage)
        width = round_up(width, product.span)
        added = np.zeros((rows, 0), np.float32) if residual is None else residual
        assert added.shape[1] in (0, 1, layer.outputs)
        padded_outputs = self.padded_outputs(layer.outputs)
        sizes = {
            **self._packed_sizes(layer.storage, layer.inputs, layer.outputs),
            "rows": rows,
            "width": width,
            "words": product.input_words(width),
            "inputs": layout.padded_inputs(layer.storage, layer.inputs),
            "outputs": layer.outputs,
            "padded_outputs": padded_outputs,
            "residual_width": added.shape[1],
            "activation": signatures.FUSED_ACTIVATIONS.index(activation),
            "threads": self._code.threads,
        }
        inputs = {
            "num_tokens": num_tokens,
            "x": _padded(x, width),
            "weight": layer.weight,
            "bias": layer.bias,
            "residual": added,
        }
        if product.is_narrow:
            inputs |= _narrowing(layer, width)
        return self._call(signatures.linear(product), padded_outputs // BLOCK, sizes, inputs)["y"]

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

    def _product(self, storage: Storage) -> Product:
        if storage.group:
            return Product(storage, "int8")
        return Product(storage, storage.name if storage.name == self.operand_type else "float32")

    def _packed_sizes(self, storage: Storage, inputs: int, outputs: int) -> dict[str, int]:
        return {"panels": self.padded_outputs(outputs) // PANEL, "runs": signatures.runs_of(storage, inputs)}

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


def _narrowing(layer: Linear, width: int) -> dict[str, Any]:
    """What the rounding of a layer's inputs takes, with neutral values for all that the layer lacks."""
    return {
        "means": np.zeros(width, np.float32) if layer.input_mean is None else _padded(layer.input_mean, width),
        "factors": np.ones(width, np.float32) if layer.input_scale is None else _padded(layer.input_scale, width),
        "limit": np.zeros(1, np.float32) if layer.narrow_limit is None else layer.narrow_limit,
    }


def _padded(rows: Array, width: int) -> Array:
    """The array with zeros after each row's last item."""
    missing = width - rows.shape[-1]
    return jnp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, missing)]) if missing else rows

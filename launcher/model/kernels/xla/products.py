"""Matrix products in the types that a device multiplies quickly. Sums are always float32.

A weight that must be widened is tied to its input by a barrier, or XLA may widen every layer's at once.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import optimization_barrier

from launcher.storage import HALF_TYPES, TERMS, Storage

Integers = tuple[Array, Array]  # [groups, group, outputs], and their scales [groups, 1, outputs]

# By default GPUs multiply float32 as TensorFloat-32, and TPUs as bfloat16.
_FLOAT32 = jax.lax.Precision.HIGHEST
_BITS = {"bfloat16": (8, 7), "float16": (5, 10)}  # of the exponent and the mantissa


@dataclass(frozen=True)
class Arithmetic:
    """How one kind of device multiplies, at one precision."""

    native_types: tuple[str, ...] = HALF_TYPES  # that the device multiplies; integers take the first
    precision: str = "auto"
    cudnn_head_dim: int = 0  # the largest head that cuDNN's fused attention takes on this device, if it has that

    @property
    def operand_type(self) -> str:
        """The type of the cache, and of what a lossy precision multiplies."""
        if self.precision == "auto":
            return "float32"
        return self.precision if self.precision in TERMS else self.native_types[0]

    def has_fused_attention(self, head_dim: int) -> bool:
        """Whether cuDNN can attend at this precision. It takes only 16-bit types, so never at `auto`."""
        return self.operand_type in self.native_types and head_dim <= self.cudnn_head_dim and head_dim % 8 == 0

    def product(self, x: Array, weight: Array) -> Array:
        """Float32 [rows, inputs] times [inputs, outputs] of any floating type."""
        dtype = weight.dtype.name
        if dtype == "float32":
            return self.contract("ri,io->ro", x, weight)
        if dtype not in self.native_types:
            return self.contract("ri,io->ro", *optimization_barrier((x, weight)))
        terms = TERMS[dtype] if self.precision == "auto" else 1
        return _within_range(lambda rows: self._product_in_terms(rows, weight, terms), x, dtype)

    def integer_product(self, x: Array, weight: Integers, storage: Storage) -> Array:
        dtype = self.operand_type
        x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % storage.group)))
        x, weight = optimization_barrier((x, weight))
        # XLA widens integers as it multiplies, but scales them only through memory. With few rows, each group's
        # sums are less to write than the matrix.
        if 2 * len(x) >= storage.group:
            return self.product(x, dequantize(weight, storage).astype(dtype))

        def by_groups(rows: Array) -> Array:
            packed, scales = weight
            integers = _unpacked(packed, storage).astype(dtype)
            sums = self.contract("rgi,gio->gro", rows.reshape(len(x), len(packed), -1), integers)
            return (sums * scales).sum(0)

        return _within_range(by_groups, x, dtype)

    def contract(self, axes: str, x: Array, stored: Array) -> Array:
        """An einsum in the stored operand's type, if the device has that."""
        if stored.dtype.name in self.native_types:
            return jnp.einsum(axes, x.astype(stored.dtype), stored, preferred_element_type=jnp.float32)
        return jnp.einsum(axes, x, stored.astype(jnp.float32), precision=_FLOAT32)

    def _product_in_terms(self, x: Array, weight: Array, count: int) -> Array:
        """x is split into terms of the weights' type, which go in as more rows. Widening the weights instead would
        write and read them again."""
        bits = _BITS[weight.dtype.name]
        terms = []
        for _ in range(count):
            terms.append(jax.lax.reduce_precision(x, *bits))  # XLA may drop a cast there and back
            x = x - terms[-1]
        return self.contract("ri,io->ro", jnp.concatenate(terms), weight).reshape(count, len(x), -1).sum(0)


def dequantize(weight: Integers, storage: Storage) -> Array:
    """The matrix as float32 [inputs, outputs]."""
    integers, scales = weight
    return (_unpacked(integers, storage).astype(jnp.float32) * scales).reshape(-1, integers.shape[-1])


def _unpacked(integers: Array, storage: Storage) -> Array:
    return jnp.concatenate([integers << 4 >> 4, integers >> 4], 1) if storage.bits == 4 else integers


def _within_range(product: Callable[[Array], Array], x: Array, dtype: str) -> Array:
    """`product(x)`, with each row scaled into float16's narrow range if that is the type."""
    if dtype != "float16":
        return product(x)
    _, exponent = jnp.frexp(jnp.abs(x).max(1, keepdims=True))
    scale = jnp.ldexp(jnp.float32(1), jnp.maximum(exponent - 15, -100))
    return product(x / scale) * scale

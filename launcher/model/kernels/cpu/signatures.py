"""What each CPU kernel takes and gives, declared once for its caller and for its source.

A kernel gets a job: the addresses of its item count, of its int32 sizes, of its inputs and of its outputs, in the
order of its signature. Machine code checks nothing, so the caller checks each array here, when tracing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from launcher.mesh.shapes import PAGE
from launcher.model.kernels.cpu.layout import Product, panel_bytes, run_inputs, step_inputs
from launcher.model.kernels.cpu.target import BLOCK, DEPTH, PANEL, TILE_ROWS
from launcher.storage import INT4, INT8, STORAGES, Storage
from launcher.util.sizes import ceil_div

# Places in a job. Before its sizes come the indices of its kernel and of its prologue, which is -1 if it has none.
ITEMS_WORD, SIZES_WORD, FIRST_BUFFER_WORD = range(3)
FIRST_SIZE = 2
MOST_JOB_WORDS = 32
# What `linear` can apply. Its size `activation` is a place in this.
FUSED_ACTIVATIONS = (None, "gelu_tanh", "gelu_erf")


@dataclass(frozen=True)
class Buffer:
    dtype: str
    shape: tuple[str | int, ...]  # a name stands for one of the signature's sizes
    is_strided: bool = False  # on the host; the kernel then takes the strides among its sizes

    def shape_for(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[size] if isinstance(size, str) else size for size in self.shape)


@dataclass(frozen=True)
class Signature:
    name: str
    sizes: tuple[str, ...]
    inputs: Mapping[str, Buffer]
    outputs: Mapping[str, Buffer]
    in_place: Mapping[str, str] = field(default_factory=dict)  # each output that takes an input's memory
    # A kernel that first runs on the same job, with as many items as the first input counts. It saves a call of XLA's.
    prologue: str | None = None

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {**self.inputs, **self.outputs}

    @property
    def kernels(self) -> tuple[str, ...]:
        """The names of those that run, in order."""
        return (self.prologue, self.name) if self.prologue else (self.name,)

    def ordered_sizes(self, sizes: Mapping[str, int]) -> list[int]:
        self._require_names("sizes", self.sizes, sizes)
        return [sizes[name] for name in self.sizes]

    def ordered_arrays(
        self, declared: Mapping[str, Buffer], arrays: Mapping[str, Any], sizes: Mapping[str, int]
    ) -> list[Any]:
        """The arrays in the order of the job. Raises TypeError for one that is not as declared."""
        self._require_names("buffers", tuple(declared), arrays)
        for name, buffer in declared.items():
            array = arrays[name]
            expected = f"{buffer.dtype}{list(buffer.shape_for(sizes))}"
            found = f"{array.dtype.name}{list(array.shape)}"
            if found != expected:
                raise TypeError(f"the kernel {self.name} takes {name} as {expected}, but got {found}")
            if isinstance(array, np.ndarray) and not (buffer.is_strided or array.flags.c_contiguous):
                raise TypeError(f"the kernel {self.name} takes {name} in row-major order")
        return [arrays[name] for name in declared]

    def _require_names(self, kind: str, declared: tuple[str, ...], given: Mapping[str, Any]) -> None:
        if set(declared) != set(given):
            raise TypeError(f"the kernel {self.name} takes the {kind} {sorted(declared)}, but got {sorted(given)}")


def _floats(*shape: str | int) -> Buffer:
    return Buffer("float32", shape)


def _ints(*shape: str | int) -> Buffer:
    return Buffer("int32", shape)


def _packed(storage: Storage, runs: str = "runs") -> Buffer:
    """A packed matrix, whose panels are runs of groups or of steps.

    Floats travel as unsigned integers, or XLA would widen those that pass through a loop.
    """
    if storage.group:
        return _ints("panels", runs, panel_bytes(storage, storage.group) // 4)
    return Buffer(f"uint{storage.bits}", ("panels", runs, PANEL, step_inputs(storage)))


def runs_of(storage: Storage, inputs: int) -> int:
    """The groups, or else the steps, in a panel."""
    return ceil_div(inputs, run_inputs(storage))


NORMALIZE = Signature(
    "normalize",
    sizes=("rows", "width"),
    inputs={"epsilon": _floats(), "x": _floats("rows", "width"), "scale": _floats("width"), "bias": _floats("width")},
    outputs={"y": _floats("rows", "width")},
)

# The types of the key-value cache. As integers, each key and each value has a float32 scale, so none is out of range.
FLOAT_CACHE = STORAGES["float32"]
INTEGER_CACHE = Storage("int16", 16)
CACHE_STORAGES = (FLOAT_CACHE, INTEGER_CACHE)


def cache_lines(storage: Storage, features: int) -> int:
    """The size of one head's keys or values in a page, in lines of PAGE items. The scales fill the last two."""
    return features + 2 if storage == INTEGER_CACHE else features


def allocate(storage: Storage) -> Signature:
    """One kernel serves every type."""
    outputs = {"y": Buffer(storage.name, ("rows", "width"))}
    return Signature("allocate", sizes=("rows", "width", "item_bytes"), inputs={}, outputs=outputs)


def attend(storage: Storage) -> Signature:
    keys = Buffer(storage.name, ("pages", "heads", "key_lines", PAGE))
    values = Buffer(storage.name, ("pages", "heads", "value_lines", PAGE))
    return Signature(
        f"attend_{storage.name}",
        sizes=(
            *("rows", "max_seqs", "boundaries", "pages_per_seq", "pages", "window"),
            *("heads", "head_dim", "padded_dim", "key_lines", "value_lines", "threads", "scratch_width"),
        ),
        inputs={
            "scale": _floats(),
            "qkv": _floats("rows", 3, "heads", "head_dim"),
            "query_start_loc": _ints("boundaries"),
            "positions": _ints("rows"),
            "block_table": _ints("max_seqs", "pages_per_seq"),
            "old_keys": keys,
            "old_values": values,
        },
        outputs={
            "out": _floats("rows", "heads", "head_dim"),
            "keys": keys,
            "values": values,
            "scratch": _floats("threads", TILE_ROWS, "scratch_width"),
        },
        in_place={"keys": "old_keys", "values": "old_values"},
    )


def linear(product: Product) -> Signature:
    """A narrow product's prologue rounds (x - means) * factors into `narrowed`, which the tiles then read.

    A row is wide if it has a second term there, as integers do whose sum of squares is over the limit.
    """
    inputs = {
        "num_tokens": _ints(1),
        "x": _floats("rows", "width"),
        "weight": _packed(product.weights),
        "bias": _floats("padded_outputs"),
        "residual": _floats("rows", "residual_width"),
    }
    outputs = {"y": _floats("rows", "outputs"), "scratch": _floats("threads", product.terms, "rows", BLOCK)}
    if product.widens_slabs:
        outputs |= {"widened": _floats("threads", DEPTH, BLOCK)}
    if product.is_narrow:
        inputs |= {"means": _floats("width"), "factors": _floats("width"), "limit": _floats(1)}
        outputs |= {"narrowed": _ints(product.terms, "rows", "words"), "is_wide": _ints("rows")}
    return Signature(
        f"linear_{product.name}",
        sizes=(
            *("rows", "width", "words", "inputs", "outputs", "padded_outputs", "panels", "runs"),
            *("residual_width", "activation", "threads"),
        ),
        inputs=inputs,
        outputs=outputs,
        prologue=f"narrow_{product.name}" if product.is_narrow else None,
    )


def pack(storage: Storage) -> Signature:
    """The source lands in the packed matrix from `first_row` and `first_column` on."""
    return Signature(
        f"pack_{storage.name}",
        sizes=("rows", "columns", "row_stride", "column_stride", "first_row", "first_column", "panels", "runs"),
        inputs={"source": Buffer(storage.name, ("rows", "columns"), is_strided=True)},
        outputs={"packed": _packed(storage)},
    )


def quantize(source: Storage, result: Storage) -> Signature:
    return Signature(
        f"quantize_{source.name}_to_{result.name}",
        sizes=("panels", "inputs", "source_runs", "runs"),
        inputs={"source": _packed(source, "source_runs"), "means": _floats("inputs"), "factors": _floats("inputs")},
        outputs={"packed": _packed(result)},
    )


FLOAT_STORAGES = [storage for storage in STORAGES.values() if not storage.group]
NARROW_PRODUCTS = (Product(STORAGES["bfloat16"], "bfloat16"), Product(INT8, "int8"), Product(INT4, "int8"))
PRODUCTS = (*map(Product, FLOAT_STORAGES), *NARROW_PRODUCTS)
# The sources and results of `quantize`.
ROUNDINGS = (*((source, result) for source in FLOAT_STORAGES for result in (INT8, INT4)), (INT8, INT4))
SIGNATURES = (
    NORMALIZE,
    allocate(FLOAT_CACHE),
    *map(attend, CACHE_STORAGES),
    *map(linear, PRODUCTS),
    *map(pack, FLOAT_STORAGES),
    *(quantize(source, result) for source, result in ROUNDINGS),
)

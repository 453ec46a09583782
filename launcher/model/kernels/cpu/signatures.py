"""What each CPU kernel takes and gives, declared once for its caller and for its source.

A kernel gets a job: the addresses of its item count, of its int32 sizes, of its inputs and of its outputs, in the
order of its signature. Machine code checks nothing, so the caller checks each array here, when tracing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from launcher.mesh.shapes import PAGE
from launcher.model.kernels.cpu.target import BLOCK, PANEL, TILE_ROWS, panel_bytes
from launcher.storage import STORAGES, Storage

# Places in a job. The first of the sizes is the kernel's own index.
ITEMS_WORD, SIZES_WORD, FIRST_BUFFER_WORD = range(3)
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

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {**self.inputs, **self.outputs}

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


def _packed(storage: Storage) -> Buffer:
    """A packed matrix. Floats travel as unsigned integers, or XLA would widen those that pass through a loop."""
    if storage.group:
        return _ints("panels", "groups", panel_bytes(storage, storage.group) // 4)
    return Buffer(f"uint{storage.bits}", ("panels", "inputs", PANEL))


NORMALIZE = Signature(
    "normalize",
    sizes=("rows", "width"),
    inputs={"epsilon": _floats(), "x": _floats("rows", "width"), "scale": _floats("width"), "bias": _floats("width")},
    outputs={"y": _floats("rows", "width")},
)

QUANTIZE_ACTIVATIONS = Signature(
    "quantize_activations",
    sizes=("rows", "inputs", "padded_inputs"),
    inputs={"x": _floats("rows", "inputs")},
    outputs={"y": Buffer("int16", ("rows", "padded_inputs")), "scales": _floats("rows")},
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


def linear(storage: Storage) -> Signature:
    return Signature(
        f"linear_{storage.name}",
        sizes=(
            "rows",
            "inputs",
            "outputs",
            "padded_outputs",
            "panels",
            "groups",
            "residual_width",
            "activation",
            "threads",
        ),
        inputs={
            "num_tokens": _ints(1),
            "x": Buffer("int16" if storage.group else "float32", ("rows", "inputs")),
            "x_scales": _floats("rows"),
            "weight": _packed(storage),
            "bias": _floats("padded_outputs"),
            "residual": _floats("rows", "residual_width"),
        },
        outputs={"y": _floats("rows", "outputs"), "scratch": _floats("threads", "rows", BLOCK)},
    )


def pack(storage: Storage) -> Signature:
    """The source lands in the packed matrix from `first_row` and `first_column` on."""
    return Signature(
        f"pack_{storage.name}",
        sizes=("rows", "columns", "row_stride", "column_stride", "first_row", "first_column", "panels", "inputs"),
        inputs={"source": Buffer(storage.name, ("rows", "columns"), is_strided=True)},
        outputs={"packed": _packed(storage)},
    )


def quantize(source: Storage, result: Storage) -> Signature:
    return Signature(
        f"quantize_{source.name}_to_{result.name}",
        sizes=("panels", "inputs", "groups"),
        inputs={"source": _packed(source), "means": _floats("inputs"), "factors": _floats("inputs")},
        outputs={"packed": _packed(result)},
    )


FLOAT_STORAGES = [storage for storage in STORAGES.values() if not storage.group]
INTEGER_STORAGES = [storage for storage in STORAGES.values() if storage.group]
SIGNATURES = (
    NORMALIZE,
    QUANTIZE_ACTIVATIONS,
    allocate(FLOAT_CACHE),
    *map(attend, CACHE_STORAGES),
    *map(linear, STORAGES.values()),
    *map(pack, FLOAT_STORAGES),
    *(quantize(source, result) for source in FLOAT_STORAGES for result in INTEGER_STORAGES),
)

"""Which `mesh_shape` and `layout` gpt-neo accepts, and one that suits given devices."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product

from launcher.devices.device import Device
from launcher.mesh.memory import FLOAT32, RUNTIME_BYTES
from launcher.spec import ModelSpec

# Dimensions that meet in one tensor, and so may not share a mesh axis, even one of size 1.
_TENSORS = (
    ("batch", "heads", "memory_length", "features_per_head"),
    *(("batch", "embd", other) for other in ("heads", "vocab", "intermediate_expanded", "features_per_head")),
)
_BY_MODEL = ("heads", "intermediate_expanded", "vocab")
_DEVICE_NAME = re.compile(r"/?(device:)?[a-z]+:[0-9]+", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    mesh_shape: str
    layout: str
    gpu_ids: tuple[str, ...] | None  # None on a TPU, where the mesh must have every core
    bytes_per_device: int
    fits: bool


def dimensions(spec: ModelSpec, batch: int) -> dict[str, int]:
    return {
        "batch": batch,
        "embd": spec.width,
        "heads": spec.heads,
        "features_per_head": spec.head_dim,
        "intermediate_expanded": spec.mlp_width,
        "vocab": spec.vocab_size,
        "memory_length": spec.context,
        "sequence": 1,  # while it decodes
    }


def objection(spec: ModelSpec, batch: int, mesh_shape: object, layout: object, devices: Sequence[str]) -> str | None:
    """Why `main.py --predict` would fail, or None."""
    axis_pairs, rules = _pairs(mesh_shape), _pairs(layout)
    if axis_pairs is None or rules is None or not all(size.isdecimal() and len(size) < 9 for _, size in axis_pairs):
        return "mesh_shape and layout must both be name:value pairs"
    axes = {name: int(size) for name, size in axis_pairs}
    if len(axes) < len(axis_pairs):
        return "two mesh axes have one name"
    if (size := math.prod(axes.values())) != len(devices):
        return f"its mesh has {size} devices, not {len(devices)}"
    if not all(map(_DEVICE_NAME.fullmatch, devices)):
        return "devices are named as in device:GPU:0, with spaces between them"
    sizes, placed = dimensions(spec, batch), dict[str, str]()
    for dimension, axis in rules:
        if dimension in sizes and axis in axes:  # it ignores any other rule
            if placed.setdefault(dimension, axis) != axis:
                return f"{dimension} is on two axes"
            if sizes[dimension] % axes[axis]:
                return f"{dimension} ({sizes[dimension]}) does not divide by {axis}:{axes[axis]}"
    for first, second in (pair for tensor in _TENSORS for pair in combinations(tensor, 2)):
        if first in placed and placed[first] == placed.get(second):
            return f"{first} and {second} share the axis {placed[first]}"
    return None


def derive_layout(spec: ModelSpec, batch: int, devices: Sequence[Device], wanted: int) -> Layout:
    """A layout that fits, on as near to `wanted` devices as the sizes allow; failing that, the nearest to fitting.

    Axis x splits the batch, y the heads, hidden units and vocabulary where they divide, and z the width.
    """
    ranked, on_tpu = sorted(devices, key=lambda device: -device.free_bytes), devices[0].platform == "tpu"
    sizes, parameters = dimensions(spec, batch), _parameters(spec)

    def need(split: tuple[int, int, int]) -> int:
        return _bytes_per_device(spec, sizes, parameters, *split) + RUNTIME_BYTES[devices[0].platform]

    def badness(split: tuple[int, int, int]) -> tuple[int, ...]:
        used = len(ranked) if on_tpu else math.prod(split)
        distance = abs(math.prod(split) - (len(ranked) if on_tpu else wanted))
        splits_no_heads = spec.heads % split[1] > 0
        return max(0, need(split) - ranked[used - 1].free_bytes), distance, splits_no_heads, split[2], need(split)

    splits = [split for split in _splits(sizes, len(ranked)) if not on_tpu or len(ranked) % math.prod(split) == 0]
    x, y, z = best = min(splits, key=badness)
    spare = len(ranked) // (x * y * z) if on_tpu else 1  # an axis that no rule uses only repeats the work
    axes = {name: size for name, size in {"x": x, "y": y, "z": z, "spare": spare}.items() if size > 1 or name == "x"}
    rules = {"batch": "x", **{name: "y" for name in _BY_MODEL if sizes[name] % y == 0}, "embd": "z"}
    chosen = sorted(ranked[: x * y * z], key=lambda device: device.index)
    return Layout(
        mesh_shape=",".join(f"{name}:{size}" for name, size in axes.items()),
        layout=",".join(f"{dimension}:{axis}" for dimension, axis in rules.items() if axis in axes),
        gpu_ids=None if on_tpu else tuple(map(device_name, chosen)),
        bytes_per_device=need(best),
        fits=not badness(best)[0],
    )


def device_name(device: Device) -> str:
    return f"device:{device.platform.upper()}:{device.index}"


def _pairs(text: object) -> list[tuple[str, str]] | None:
    if not isinstance(text, str):
        return None
    parts = [word.split(":") for word in re.sub("[,.;]", " ", text).split()]
    return [(name, value) for name, value in parts] if all(len(part) == 2 for part in parts) else None


def _splits(sizes: dict[str, int], most: int) -> Iterator[tuple[int, int, int]]:
    def divisors(*names: str) -> list[int]:
        return [count for count in range(1, most + 1) if any(sizes[name] % count == 0 for name in names)]

    options = product(divisors("batch"), divisors("heads", "intermediate_expanded"), divisors("embd"))
    return (split for split in options if math.prod(split) <= most)


def _parameters(spec: ModelSpec) -> dict[str, int]:
    """By the dimension of `_BY_MODEL` that can split them."""
    names = {"heads": "heads", "mlp": "intermediate_expanded", "vocab": "vocab"}
    counts = dict.fromkeys(("", *_BY_MODEL), 0)
    for tensor in spec.tensors().values():
        counts[next((names[axis] for axis in tensor.axes if axis in names), "")] += math.prod(tensor.shape)
    return counts


def _bytes_per_device(
    spec: ModelSpec, sizes: dict[str, int], parameters: dict[str, int], x: int, y: int, z: int
) -> int:
    """Its slices are float32 whatever the precision, and its first pass always covers the whole context."""
    split = {"": 1} | {name: y if sizes[name] % y == 0 else 1 for name in _BY_MODEL}
    weights = sum(count // (split[name] * z) for name, count in parameters.items())
    per_position = (2 * spec.layers * spec.width + spec.heads * spec.context) // split["heads"]
    return FLOAT32 * (weights + sizes["batch"] // x * spec.context * (per_position + spec.vocab_size // split["vocab"]))

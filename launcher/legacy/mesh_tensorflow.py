"""Which `mesh_shape` and `layout` gpt-neo accepts, and one that suits given devices."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product
from typing import NamedTuple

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
class MtfLayout:
    """A mesh of Mesh TensorFlow and the rules that lay tensors on it, as gpt-neo's config and flags spell them."""

    mesh_shape: str
    layout: str
    gpu_ids: tuple[str, ...] | None  # None on a TPU, where the mesh must have every core
    bytes_per_device: int
    fits: bool


class _Split(NamedTuple):
    """The sizes of the mesh axes that split tensors."""

    x: int  # the batch
    y: int  # the heads, hidden units and vocabulary, where they divide
    z: int  # the width

    @property
    def size(self) -> int:
        return self.x * self.y * self.z


def dimensions(spec: ModelSpec, batch: int) -> dict[str, int]:
    """The sizes of a model's dimensions, by gpt-neo's names for them."""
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
    """The reason why `main.py --predict` would fail, or None."""
    axis_pairs = _pairs(mesh_shape)
    rules = _pairs(layout)
    if axis_pairs is None or rules is None or not all(size.isdecimal() and len(size) < 9 for _, size in axis_pairs):
        return "mesh_shape and layout must both be name:value pairs"
    axes = {name: int(size) for name, size in axis_pairs}
    if len(axes) < len(axis_pairs):
        return "two mesh axes have one name"
    size = math.prod(axes.values())
    if size != len(devices):
        return f"its mesh has {size} devices, not {len(devices)}"
    if not all(map(_DEVICE_NAME.fullmatch, devices)):
        return "devices are named as in device:GPU:0, with spaces between them"
    return _objection_to_rules(rules, axes, dimensions(spec, batch))


def _objection_to_rules(rules: list[tuple[str, str]], axes: dict[str, int], sizes: dict[str, int]) -> str | None:
    placed: dict[str, str] = {}  # the axis of each split dimension
    for dimension, axis in rules:
        if dimension in sizes and axis in axes:  # it ignores any other rule
            if placed.setdefault(dimension, axis) != axis:
                return f"{dimension} is on two axes"
            if sizes[dimension] % axes[axis]:
                return f"{dimension} ({sizes[dimension]}) does not divide by {axis}:{axes[axis]}"
    for tensor in _TENSORS:
        for first, second in combinations(tensor, 2):
            if first in placed and placed[first] == placed.get(second):
                return f"{first} and {second} share the axis {placed[first]}"
    return None


def derive_layout(spec: ModelSpec, batch: int, devices: Sequence[Device], wanted: int) -> MtfLayout:
    """A layout that fits, on as near to `wanted` devices as the sizes allow; failing that, the nearest to fitting."""
    ranked = sorted(devices, key=lambda device: -device.free_bytes)
    platform = devices[0].platform
    on_tpu = platform == "tpu"
    sizes = dimensions(spec, batch)
    parameters = _parameters(spec)
    splits = list(_splits(sizes, len(devices)))
    if on_tpu:  # its mesh has every core
        wanted = len(devices)
        splits = [split for split in splits if len(devices) % split.size == 0]

    def need(split: _Split) -> int:
        return _bytes_per_device(spec, sizes, parameters, split) + RUNTIME_BYTES[platform]

    def shortfall(split: _Split) -> int:
        fullest = ranked[-1] if on_tpu else ranked[split.size - 1]
        return max(0, need(split) - fullest.free_bytes)

    def badness(split: _Split) -> tuple[int, ...]:
        distance = abs(split.size - wanted)
        splits_no_heads = spec.heads % split.y > 0
        return shortfall(split), distance, splits_no_heads, split.z, need(split)

    best = min(splits, key=badness)
    spare = len(devices) // best.size if on_tpu else 1  # an axis that no rule uses only repeats the work
    axes = {"x": best.x, "y": best.y, "z": best.z, "spare": spare}
    axes = {name: size for name, size in axes.items() if size > 1 or name == "x"}
    rules = {"batch": "x"}
    rules |= {name: "y" for name in _BY_MODEL if sizes[name] % best.y == 0}
    rules["embd"] = "z"
    chosen = sorted(ranked[: best.size], key=lambda device: device.index)
    return MtfLayout(
        mesh_shape=",".join(f"{name}:{size}" for name, size in axes.items()),
        layout=",".join(f"{dimension}:{axis}" for dimension, axis in rules.items() if axis in axes),
        gpu_ids=None if on_tpu else tuple(device_name(device) for device in chosen),
        bytes_per_device=need(best),
        fits=not shortfall(best),
    )


def device_name(device: Device) -> str:
    return f"device:{device.platform.upper()}:{device.index}"


def _pairs(text: object) -> list[tuple[str, str]] | None:
    """The pairs of "name:value,name:value", or None for anything else."""
    if not isinstance(text, str):
        return None
    pairs = []
    for word in re.sub("[,.;]", " ", text).split():
        if word.count(":") != 1:
            return None
        name, value = word.split(":")
        pairs.append((name, value))
    return pairs


def _splits(sizes: dict[str, int], most: int) -> Iterator[_Split]:
    """The splits over at most `most` devices in which each axis divides one of its dimensions."""

    def divisors(*names: str) -> list[int]:
        return [count for count in range(1, most + 1) if any(sizes[name] % count == 0 for name in names)]

    for x, y, z in product(divisors("batch"), divisors("heads", "intermediate_expanded"), divisors("embd")):
        if x * y * z <= most:
            yield _Split(x, y, z)


def _parameters(spec: ModelSpec) -> dict[str, int]:
    """The number of weights that each dimension of `_BY_MODEL` can split. The rest count under the empty name."""
    names = {"heads": "heads", "mlp": "intermediate_expanded", "vocab": "vocab"}
    counts = dict.fromkeys(("", *_BY_MODEL), 0)
    for tensor in spec.tensors().values():
        dimension = next((names[axis] for axis in tensor.axes if axis in names), "")
        counts[dimension] += math.prod(tensor.shape)
    return counts


def _bytes_per_device(spec: ModelSpec, sizes: dict[str, int], parameters: dict[str, int], split: _Split) -> int:
    """gpt-neo's memory on a device. Its shards are always float32, and its prefill always covers the whole context."""
    shards = {"": 1}
    for name in _BY_MODEL:
        shards[name] = split.y if sizes[name] % split.y == 0 else 1
    weights = sum(count // (shards[name] * split.z) for name, count in parameters.items())
    positions = sizes["batch"] // split.x * spec.context
    cache_and_scores = (2 * spec.layers * spec.width + spec.heads * spec.context) // shards["heads"]
    logits = spec.vocab_size // shards["vocab"]
    return FLOAT32 * (weights + positions * (cache_and_scores + logits))

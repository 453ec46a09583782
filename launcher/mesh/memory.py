"""Estimates of the bytes that each device holds."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from launcher.devices.cpu import usable_cores
from launcher.devices.device import Device, Platform
from launcher.mesh.axes import heads_per_shard, shard_size
from launcher.mesh.calibration import TILE_COLUMNS, CalibrationSize
from launcher.mesh.shapes import LOGIT_ROWS, PAGE, StepShape, WorkShape
from launcher.spec import Axis, ModelSpec
from launcher.storage import INT4, INT8, asked_storage
from launcher.util.sizes import round_up

FLOAT32 = 4
_FUSED = ("query", "key", "value")
_CPU_VALUE_BLOCK = 64  # the CPU kernels pad a value's features to a multiple of this
# Python, JAX, the tokenizer and compiled code on the host, as measured; a guess for an accelerator's own context.
RUNTIME_BYTES: dict[Platform, int] = {"cpu": 300_000_000, "gpu": 500_000_000, "tpu": 250_000_000}
# CUDA's context grows with the card. PyTorch's users report about 300 MB, and 450 MB on a 48 GB card.
_SMALL_CARD_BYTES = 16 << 30
_SMALL_CARD_RUNTIME = 300_000_000
_LOADING_BYTES = 10  # at most, for a weight in hand: 4 as stored, 4 as laid out, and 2 for the step before or after
_LOADING_THREAD_BYTES = 3_000_000  # the tile that a thread rounds


@dataclass(frozen=True)
class Memory:
    """The bytes on one device, by their use."""

    weights: int
    cache: int
    activations: int
    runtime: int

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.activations + self.runtime


class Footprint:
    """A model's sizes, grouped so that each mesh takes only a few sums."""

    def __init__(self, spec: ModelSpec, exact_bytes: Mapping[str, int], precision: str) -> None:
        """`exact_bytes` gives, for each tensor, the bytes that are known to hold one of its weights exactly."""
        self.spec = spec
        self.precision = precision
        self.windows = Counter(spec.windows)
        self.is_integer = precision in ("int8", "int4")
        self._exact_bytes = exact_bytes
        self._groups = Counter[tuple[tuple[Axis, ...], float]]()  # tensors, by their axes and bytes a weight
        for name, tensor in spec.tensors().items():
            loaded: float = FLOAT32
            if len(tensor.axes) > 1:
                asked = asked_storage(precision, tensor.axes)
                loaded = asked.bytes_per_weight if asked else min(_kept_bytes(name, exact_bytes), FLOAT32)
            self._groups[tensor.axes, loaded] += 1
        self._weights: dict[int, int] = {}

    def at_precision(self, precision: str) -> "Footprint":
        return Footprint(self.spec, self._exact_bytes, precision)

    def weights(self, shards: int) -> int:
        """The bytes of the weights on each of `shards` devices."""
        if shards not in self._weights:
            total = 0
            for (axes, item_bytes), count in self._groups.items():
                shard_shape = [shard_size(self.spec, axis, shards) for axis in axes]
                total += int(count * item_bytes * math.prod(shard_shape))
            self._weights[shards] = total
        return self._weights[shards]

    @cached_property
    def as_int8(self) -> "Footprint":
        return self.at_precision("int8")

    def layer_weights(self, shards: int) -> int:
        """The number of weights in the layers' matrices, on each of `shards` devices."""
        total = 0
        for (axes, _), count in self._groups.items():
            if len(axes) > 1 and asked_storage("int4", axes) == INT4:
                total += count * math.prod(shard_size(self.spec, axis, shards) for axis in axes)
        return total

    @property
    def cache_item_bytes(self) -> int:
        return FLOAT32 if self.precision == "auto" else 2

    def _cache(self, shape: WorkShape, shards: int, platform: Platform) -> int:
        heads = heads_per_shard(self.spec, shards)
        head_dim = self.spec.head_dim
        positions = PAGE * sum(count * shape.pool_pages(window) for window, count in self.windows.items())
        value_dim = round_up(head_dim, _CPU_VALUE_BLOCK) if platform == "cpu" else head_dim
        has_scales = platform == "cpu" and self.precision != "auto"  # one for each key and one for each value
        scale_bytes = 2 * FLOAT32 if has_scales else 0
        return heads * positions * (self.cache_item_bytes * (head_dim + value_dim) + scale_bytes)

    def memory(self, shape: WorkShape, shards: int, platform: Platform, scoring: bool, runtime: int) -> Memory:
        spec = self.spec
        features = shard_size(spec, "heads", shards)
        row = 4 * spec.width + 4 * features + shard_size(spec, "mlp", shards)
        logit_rows = 2 * shape.max_seqs + (min(shape.prefill_rows, LOGIT_ROWS) if scoring else 0)
        activations = FLOAT32 * (shape.prefill_rows * row + logit_rows * spec.vocab_size)
        if platform != "cpu":
            activations += self._scratch(shape, shards, scoring)
        return Memory(
            weights=self.weights(shards),
            cache=self._cache(shape, shards, platform),
            activations=activations,
            runtime=runtime,
        )

    def _scratch(self, shape: WorkShape, shards: int, scoring: bool) -> int:
        """The most that the XLA kernels hold beyond the CPU kernels: a layer's scores, or one product's parts."""
        spec = self.spec
        step = StepShape(shape.prefill_rows, shape.pages_per_seq, is_prefill=True)
        tile_bytes = 2 * FLOAT32 * step.tile_rows + self.cache_item_bytes * spec.head_dim
        scores = step.tiles * heads_per_shard(spec, shards) * shape.capacity * tile_bytes
        logit_rows = max(shape.max_seqs, min(shape.prefill_rows, LOGIT_ROWS) if scoring else 0)
        vocab = shard_size(spec, "vocab", shards)
        if self.is_integer:  # a matrix is widened to 16 bits; for few rows, its groups' sums take less
            head_columns = vocab * min(2 * logit_rows, INT8.group) // INT8.group
            widest = max(shard_size(spec, "mlp", shards), head_columns)
            return max(scores, 2 * spec.width * widest)
        if self.precision == "auto":
            return max(scores, 3 * FLOAT32 * logit_rows * vocab)
        return scores

    def host_peak_while_loading(self, shards: int = 1) -> int:
        """The most that the host holds while loading, beside any weights that stay in its memory."""
        in_hand = _LOADING_BYTES * most_weights_loading(self.spec)
        if self.is_integer:
            calibration = CalibrationSize.of(self.spec, shards)
            in_hand += calibration.covariance_bytes + FLOAT32 * calibration.block * TILE_COLUMNS * usable_cores()
        return RUNTIME_BYTES["cpu"] + in_hand + _LOADING_THREAD_BYTES * usable_cores()


def most_weights_loading(spec: ModelSpec) -> int:
    """The most weights that the loader has in hand at once: as many as its largest matrix needs anyway."""
    fused_projections = 3 * spec.width + spec.mlp_width
    return spec.width * max(spec.vocab_size, spec.context, fused_projections)


def _kept_bytes(name: str, exact_bytes: Mapping[str, int]) -> int:
    """The bytes of a weight in a matrix that is kept exact. Query, key and value share one array, and so one type."""
    layer, _, part = name.removesuffix(".weight").rpartition(".")
    if part not in _FUSED:
        return exact_bytes[name]
    return max(exact_bytes[f"{layer}.{each}.weight"] for each in _FUSED)


def runtime_bytes(device: Device) -> int:
    is_small_card = device.platform == "gpu" and device.memory_bytes <= _SMALL_CARD_BYTES
    return _SMALL_CARD_RUNTIME if is_small_card else RUNTIME_BYTES[device.platform]

"""The pytrees that the transformer works on. Shapes are those that one device sees."""

from dataclasses import dataclass, field
from typing import Any

from jax import Array
from jax.tree_util import register_dataclass

from launcher.storage import Storage


@register_dataclass
@dataclass(frozen=True)
class Linear:
    weight: Any  # [inputs, outputs] in the kernels' own layout: one array or several
    bias: Array  # float32, padded as the kernels pad the outputs
    outputs: int = field(metadata={"static": True})
    storage: Storage = field(metadata={"static": True})


@register_dataclass
@dataclass(frozen=True)
class Table:
    """A matrix [width, entries], which is `centre + spread * linear` where those two are given."""

    linear: Linear
    centre: Linear | None = None  # [width, 1]
    spread: Array | None = None  # [width]


@register_dataclass
@dataclass(frozen=True)
class Norm:
    gain: Array  # [width]
    bias: Array  # [width]


@register_dataclass
@dataclass(frozen=True)
class Branch:
    """What a layer adds to its input: attention, or an MLP."""

    norm: Norm | None
    inward: Linear  # for attention: this device's queries, then its keys, then its values
    outward: Linear
    gain: Array | None  # [1]


@register_dataclass
@dataclass(frozen=True)
class Layer:
    macaron: Branch | None
    attention: Branch | None
    mlp: Branch


@register_dataclass
@dataclass(frozen=True)
class Weights:
    embedding: Table  # [width, vocabulary]
    shift: Array | None  # [width], added to every embedding
    positions: Table | None  # [width, context]; absent with rotary positions
    turns: Array | None  # `rotary_table`; absent with learnt positions
    layers: list[Layer]
    final_norm: Norm | None
    head: Table | None  # absent when the embedding serves


@register_dataclass
@dataclass(frozen=True)
class LayerCache:
    """[slots, heads, ...] in the kernels' own type and layout. Position p lies at p modulo the cache's length."""

    keys: Array
    values: Array


@register_dataclass
@dataclass(frozen=True)
class Batch:
    """One step's tokens, end to end. A run is consecutive tokens of one sequence; padding follows the last run.

    Slot 1 decoding its 8th token while slot 0 starts on a prompt of 3, in a batch of 6 rows and 3 slots:
        slots      1 0 0 0 3 3        run_starts  0 1 4 4
        positions  7 0 1 2 0 0        runs        2
    """

    tokens: Array  # [rows]
    positions: Array  # [rows]
    slots: Array  # [rows]; padding names a slot past the last
    run_starts: Array  # [slots + 1]; the last entry is the count of live rows
    runs: Array  # [1]
    wanted: Array  # [rows]; first come the rows whose logits are needed
    wanted_count: Array  # [1]

    @property
    def live(self) -> Array:
        return self.run_starts[-1:]


Cache = list[LayerCache | None]  # None for a layer without attention

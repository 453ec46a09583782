"""The one table of which tensor axes are split across devices, and each device's shard."""

from dataclasses import dataclass

from launcher.errors import InputError, Option, brief
from launcher.spec import Axis, ModelSpec
from launcher.util.sizes import ceil_div

DATA = "data"
MODEL = "model"
VOCAB_LINE = 64  # logits come in whole lines of this many

MESH_AXIS: dict[Axis, str | None] = {
    "heads": MODEL,
    "mlp": MODEL,
    "vocab": MODEL,
    "embed": None,
    "position": None,
    "virtual": None,
}


@dataclass(frozen=True)
class MeshShape:
    """A mesh of `data` replicas of the model, each split over `model` devices."""

    data: int = 1
    model: int = 1

    @property
    def size(self) -> int:
        return self.data * self.model

    def __str__(self) -> str:
        return f"data:{self.data},model:{self.model}"

    @classmethod
    def parse(cls, text: str) -> "MeshShape":
        sizes: dict[str, int] = {}
        for pair in text.lower().split(","):
            name, _, size = (word.strip() for word in pair.partition(":"))
            is_new_axis = name in (DATA, MODEL) and name not in sizes
            is_size = size.isdecimal() and len(size) < 7 and int(size) > 0
            if not (is_new_axis and is_size):
                raise InputError(
                    Option("mesh"),
                    f" {brief(text)} is not a mesh. Give each of data and model at most once, with a "
                    "positive size, such as data:2,model:4.",
                )
            sizes[name] = int(size)
        return cls(**sizes)


def shard_size(spec: ModelSpec, axis: Axis, shards: int) -> int:
    """The length of an axis on each of `shards` devices. Heads stay whole, and zeros pad the last shards."""
    size = spec.axis_size(axis)
    if MESH_AXIS[axis] is None:
        return size
    unit = {"heads": spec.head_dim, "vocab": VOCAB_LINE}.get(axis, 1)
    return ceil_div(size, unit * shards) * unit


def heads_per_shard(spec: ModelSpec, shards: int) -> int:
    return shard_size(spec, "heads", shards) // spec.head_dim


def shard_slice(spec: ModelSpec, axis: Axis, shards: int, shard: int) -> slice:
    """The part of an axis that one shard holds."""
    if MESH_AXIS[axis] is None:
        return slice(None)
    size = shard_size(spec, axis, shards)
    return slice(shard * size, (shard + 1) * size)

"""The one table of which tensor axes are split across devices, and each device's share."""

from dataclasses import dataclass

from launcher.errors import InputError, brief
from launcher.spec import Axis, ModelSpec

DATA, MODEL = "data", "model"
VOCAB_LINE = 64  # logits come in whole lines of this many

MESH_AXIS: dict[Axis, str | None] = {"heads": MODEL, "mlp": MODEL, "vocab": MODEL, "embed": None, "position": None}


@dataclass(frozen=True)
class MeshShape:
    """`data` copies of the model, each split over `model` devices."""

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
            if name not in {DATA, MODEL} - set(sizes) or not (size.isdecimal() and len(size) < 7 and int(size)):
                raise InputError(
                    f"--mesh {brief(text)} is not a mesh. Give each of data and model at most once, with a "
                    "positive size, such as data:2,model:4."
                )
            sizes[name] = int(size)
        return cls(**sizes)


def shard_size(spec: ModelSpec, axis: Axis, shards: int) -> int:
    """The length of an axis on each of `shards` devices. Heads stay whole, and zeros pad the last shares."""
    size = spec.axis_size(axis)
    if MESH_AXIS[axis] is None:
        return size
    unit = {"heads": spec.head_dim, "vocab": VOCAB_LINE}.get(axis, 1)
    return -(-size // (unit * shards)) * unit


def heads_per_shard(spec: ModelSpec, shards: int) -> int:
    return shard_size(spec, "heads", shards) // spec.head_dim


def shard_slice(spec: ModelSpec, axis: Axis, shards: int, shard: int) -> slice:
    size = shard_size(spec, axis, shards)
    return slice(None) if MESH_AXIS[axis] is None else slice(shard * size, (shard + 1) * size)

"""What a layout of names declares about itself."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from launcher.checkpoints.tensor import Tensor
from launcher.spec import ModelSpec

Stored = Mapping[str, Tensor]  # a checkpoint's tensors, by the names in its files


class Renamed(NamedTuple):
    """A tensor in the canonical orientation. One that has no canonical name keeps its stored name, and is refused."""

    name: str
    stored_name: str
    tensor: Tensor


@dataclass(frozen=True)
class Layout:
    """One way of naming, orienting and fusing a model's tensors."""

    recognises: Callable[[Stored], bool]
    to_canonical: Callable[[Stored, ModelSpec], Iterator[Renamed]]

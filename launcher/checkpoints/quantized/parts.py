"""The stored tensors that make up one quantised matrix."""

from dataclasses import dataclass
from typing import NoReturn

from launcher.checkpoints.tensor import Tensor
from launcher.errors import InputError, brief


@dataclass(frozen=True)
class Parts:
    """One module's tensors in a state dict. Taking one removes it, so that any left over is refused as a stray."""

    stored: dict[str, Tensor]
    module: str
    marker: Tensor  # the one that showed the module to be quantised

    def has(self, suffix: str) -> bool:
        return f"{self.module}.{suffix}" in self.stored

    def take(self, suffix: str, types: tuple[str, ...], shape: tuple[int | None, ...]) -> Tensor:
        """The tensor with a suffix. None in `shape` stands for any size but 0."""
        tensor = self.stored.pop(f"{self.module}.{suffix}", None)
        if tensor is None:
            self.refuse(f"it has no {suffix}")
        if tensor.dtype.name not in types:
            self.refuse(f"its {suffix} is {tensor.dtype.name}, not {' or '.join(types)}")
        sizes = zip(tensor.shape, shape, strict=False)
        if len(tensor.shape) != len(shape) or not all(size and wanted in (size, None) for size, wanted in sizes):
            needed = ", ".join(str(wanted or "any") for wanted in shape)
            self.refuse(f"its {suffix} has the shape {brief(list(tensor.shape))}, not [{needed}]")
        return tensor

    def refuse(self, problem: str) -> NoReturn:
        raise InputError(
            f"{brief(self.module)} in {self.marker.file} is quantised, but {problem}. Save the model again, or as "
            "floats."
        )

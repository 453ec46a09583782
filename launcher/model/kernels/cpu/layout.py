"""How a matrix [inputs, outputs] lies in memory for the CPU kernels.

It is cut into panels of PANEL columns, each of which streams from memory. A panel is a run of steps. A step holds one
input of each column, or for bfloat16 and integers a 32-bit word of consecutive inputs, as dot-product instructions take
them. With 4 bits, a word's low nibbles come before its high ones. Each group's steps are followed by its PANEL bfloat16
scales, in which columns j and j + LANES share a word.

An integer is stored unsigned, as the highest less it. That makes the commonest, 0 and the lowest, odd numbers, whose
products have evenly spread low bits, as `dot_products.py` needs.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from launcher.model.kernels.cpu import target
from launcher.storage import Storage
from launcher.util.sizes import round_up


@dataclass(frozen=True)
class Product:
    """The types of a product's operands."""

    weights: Storage
    inputs: str = "float32"  # or bfloat16, or int8

    @property
    def name(self) -> str:
        return f"{self.inputs}_by_{self.weights.name}"

    @property
    def is_narrow(self) -> bool:
        return self.inputs != "float32"

    @property
    def widens_slabs(self) -> bool:
        """Whether many rows share one widening. With AVX-512, widening in registers costs too little for that."""
        return self.weights.bits == 16 and not self.is_narrow and target.LANES == 8

    @property
    def span(self) -> int:
        """Rows of inputs are padded to a multiple of this. Narrow ones are rounded so many at a time."""
        if self.inputs == "bfloat16":
            return 32
        return run_inputs(self.weights)

    @property
    def inputs_per_word(self) -> int:
        return {"float32": 1, "bfloat16": 2, "int8": 4}[self.inputs]

    @property
    def terms(self) -> int:
        """The most terms that an input is the sum of. The second holds what rounding took from the first."""
        return 2 if self.inputs == "int8" else 1

    def input_words(self, inputs: int) -> int:
        """The size of a row of inputs. Each group of integers is followed by its scale and its sums' shortfall."""
        groups = inputs // self.weights.group if self.weights.group else 0
        return inputs // self.inputs_per_word + 2 * groups


def step_inputs(storage: Storage) -> int:
    return 32 // storage.bits if storage.group or storage.name == "bfloat16" else 1


def step_bytes(storage: Storage) -> int:
    return target.PANEL * step_inputs(storage) * storage.bits // 8


def run_inputs(storage: Storage) -> int:
    """The inputs of a group, or else of a step. A panel holds a whole number of such runs."""
    return storage.group or step_inputs(storage)


def padded_inputs(storage: Storage, inputs: int) -> int:
    return round_up(inputs, run_inputs(storage))


def panel_bytes(storage: Storage, inputs: int) -> int:
    """The size of a panel with this many inputs, which must need no padding."""
    return int(target.PANEL * inputs * storage.bytes_per_weight)


def write_integers(packed: np.ndarray, storage: Storage, integers: np.ndarray, scales: np.ndarray) -> None:
    """Fills `packed` [panels, groups, words] from int8 [groups, group, columns] and bfloat16 [groups, columns]."""
    panels, groups, _ = packed.shape
    steps = storage.group // step_inputs(storage)
    padding = panels * target.PANEL - scales.shape[1]
    words = packed[..., : steps * target.PANEL].view(np.uint32)
    scale_words = packed[..., steps * target.PANEL :].view(np.uint32)
    for group in range(groups):
        unsigned = np.uint8(storage.highest) - np.pad(integers[group], ((0, 0), (0, padding))).view(np.uint8)
        fields = unsigned.reshape(steps, -1, panels, target.PANEL).astype(np.uint32)
        fields <<= field_shifts(storage)[:, None, None]
        words[:, group] = np.bitwise_or.reduce(fields, axis=1).swapaxes(0, 1).reshape(panels, -1)
        halves = np.pad(scales[group].view(np.uint16), (0, padding)).astype(np.uint32).reshape(panels, 2, -1)
        scale_words[:, group] = halves[:, 0] | halves[:, 1] << 16


def field_shifts(storage: Storage) -> np.ndarray:
    """The lowest bit of each of a word's integers, in the order of their inputs."""
    nibble, byte = np.divmod(np.arange(step_inputs(storage), dtype=np.uint32), 4)
    shifts: np.ndarray = 8 * byte + 4 * nibble
    return shifts


def read_columns(xp: Any, packed: Any, storage: Storage, columns: Any) -> Any:
    """Some columns of a packed matrix, as float32 [columns, padded inputs]. `xp` is NumPy or JAX's."""
    panel, place = xp.divmod(columns, target.PANEL)
    if not storage.group:
        bits = packed[panel, :, place].reshape(len(columns), -1)
        return bits.view(storage.name).astype(np.float32)
    steps = storage.group // step_inputs(storage)
    words = packed[panel[:, None], :, place[:, None] + target.PANEL * np.arange(steps)]
    words = words.swapaxes(1, 2)[..., None]  # [columns, groups, steps, 1]
    integers = storage.highest - (words >> field_shifts(storage).astype(np.int32) & (1 << storage.bits) - 1)
    half, lane = xp.divmod(place, target.LANES)
    scale_words = packed[panel, :, target.PANEL * steps + lane]
    scales = (scale_words >> (16 * half[:, None]).astype(np.int32) << 16).view(np.float32)
    return (integers.astype(np.float32) * scales[..., None, None]).reshape(len(columns), -1)

"""Lays out a kernel's job in an emulator's memory, and takes the results back."""

import numpy as np

from launcher.util.sizes import round_up
from tests.emulation.emulators import MEMORY_ADDRESS, EmulationError

_JOB_BYTES = 1024
_GAP_BYTES = 1024  # between arrays
# A signalling NaN of 32 bits, and a NaN of 16: reading it spoils a result, and even adding to it changes its bits.
_FILLING = 0x7FA1
_ALIGNMENT = 64  # as XLA's


def run_job(emulator, program, arrays, outputs):
    """Runs a program whose job lists the addresses of `arrays`. Those among `outputs` change in place."""
    offsets = {}
    size = _JOB_BYTES
    for array in arrays:
        if id(array) not in offsets:  # an output that takes an input's memory is listed twice
            low, high = _extent(array)
            offsets[id(array)] = round_up(size + _GAP_BYTES - low, _ALIGNMENT)
            size = offsets[id(array)] + high

    def view(memory, array):
        return np.ndarray(array.shape, array.dtype, memory, offsets[id(array)], array.strides)

    before = np.full(round_up(size + _GAP_BYTES, _ALIGNMENT) // 2, _FILLING, np.uint16)
    before.view(np.int64)[: len(arrays)] = [MEMORY_ADDRESS + offsets[id(array)] for array in arrays]
    for array in arrays:
        view(before, array)[...] = array

    after = np.frombuffer(emulator.run(program, before.tobytes()), np.uint16)
    for array in outputs:
        array[...] = view(after, array)
        view(before, array)[...] = array
    if not np.array_equal(before, after):
        raise EmulationError("the kernel wrote outside its outputs")


def _extent(array):
    """Where an array's bytes start and end, counted from its first item."""
    if not array.size:
        return 0, 0
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    low = sum(reach for reach in reaches if reach < 0)
    high = sum(reach for reach in reaches if reach > 0)
    return low, high + array.itemsize

"""Layer normalization. An item is one row."""

import numpy as np

from launcher.model.kernels.cpu import signatures
from launcher.model.kernels.cpu.source.arguments import job_reader
from launcher.model.kernels.cpu.source.numba_internals import native
from launcher.model.kernels.cpu.source.primitives import floats

_read_job = job_reader(signatures.NORMALIZE)


@native("reassoc", "contract")
def _mean_and_variance(address: int, width: int) -> tuple[float, float]:
    x = floats(address)
    total = 0.0
    for index in range(width):
        total += x[index]
    mean = total / width
    squares = 0.0
    for index in range(width):
        squares += (x[index] - mean) * (x[index] - mean)
    return mean, squares / width


def normalize(job: int, first: int, last: int, _thread: int) -> int:
    args = _read_job(job)
    scale = floats(args.scale)
    bias = floats(args.bias)
    for row in range(first, last):
        offset = 4 * row * args.width
        x = floats(args.x + offset)
        y = floats(args.y + offset)
        exact_mean, variance = _mean_and_variance(args.x + offset, args.width)
        mean = np.float32(exact_mean)
        inverse_std = np.float32(1 / np.sqrt(variance + floats(args.epsilon)[0]))
        for index in range(args.width):
            y[index] = (x[index] - mean) * inverse_std * scale[index] + bias[index]
    return 0

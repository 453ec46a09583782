"""Layer normalisation. An item is one row."""

import numpy as np

from launcher.model.kernels.cpu.source.primitives import floats, ints, longs, native


@native("reassoc", "contract")
def _mean_and_variance(address: int, width: int) -> tuple[float, float]:
    x, total, squares = floats(address), 0.0, 0.0
    for index in range(width):
        total += x[index]
    mean = total / width
    for index in range(width):
        squares += (x[index] - mean) * (x[index] - mean)
    return mean, squares / width


def normalize(job: int, first: int, last: int, _thread: int) -> int:
    buffers = longs(job)
    width, epsilon = ints(buffers[1])[1], floats(buffers[2])[0]
    gain, bias = floats(buffers[4]), floats(buffers[5])
    for row in range(first, last):
        x, y = buffers[3] + 4 * row * width, floats(buffers[6] + 4 * row * width)
        mean, variance = _mean_and_variance(x, width)
        centre, scale = np.float32(mean), np.float32(1 / np.sqrt(variance + epsilon))
        for index in range(width):
            y[index] = (floats(x)[index] - centre) * scale * gain[index] + bias[index]
    return 0

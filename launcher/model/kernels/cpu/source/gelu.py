"""GELU in place, in both its forms, as loops that vectorise."""

import math

import numpy as np

from launcher.model.kernels.cpu.source.numba_internals import native
from launcher.model.kernels.cpu.source.primitives import exp, floats

_GELU_LINEAR = np.float32(-2 * math.sqrt(2 / math.pi))
_GELU_CUBIC = np.float32(_GELU_LINEAR * 0.044715)
# The normal distribution's tail beyond a is e^(-a^2 / 2) t P(t), where t = 1 / (1 + a / 4). These are P's coefficients,
# highest first: a least-squares fit for a from 0 to 13, with a relative error under 1.5e-7.
_TAIL_FIT = (
    *(0.0273633716, -0.161314898, 0.314873956, -0.228686616, 0.218670011),
    *(0.0252148158, 0.105864037, 0.0981975494, 0.0998177102),
)
_TAIL = tuple(np.float32(coefficient) for coefficient in _TAIL_FIT)


@native("contract")
def gelu_tanh(address: int, count: int) -> None:
    values = floats(address)
    for index in range(count):  # (1 + tanh(u)) / 2 = 1 / (1 + e^-2u)
        x = values[index]
        values[index] = x / (np.float32(1) + exp(x * (_GELU_LINEAR + _GELU_CUBIC * x * x)))


@native("contract")
def gelu_erf(address: int, count: int) -> None:
    values = floats(address)
    for index in range(count):  # x times the normal distribution's share below x, with no call, so it vectorises
        x = values[index]
        t = np.float32(1) / (np.float32(1) + np.float32(0.25) * abs(x))
        series = np.float32(0)
        for coefficient in _TAIL:
            series = series * t + coefficient
        tail = series * t * exp(np.float32(-0.5) * x * x)
        share = tail if x < 0 else np.float32(1) - tail
        values[index] = x * share

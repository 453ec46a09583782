"""Models of the true shapes with random weights, which need no file."""

from pathlib import Path

import numpy as np

from launcher.checkpoints.tensor import Tensor, sliceable
from launcher.spec import ModelSpec


def random_tensors(spec: ModelSpec, dtype: type) -> dict[str, Tensor]:
    pool = np.random.default_rng(0).normal(0, 0.02, (1 << 24) + 1).astype(dtype)

    def read(box: tuple[slice, ...]) -> np.ndarray:
        return np.resize(pool, [part.stop - part.start for part in box])

    return {name: sliceable(Path(), tensor.shape, dtype, read) for name, tensor in spec.tensors().items()}

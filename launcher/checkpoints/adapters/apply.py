"""What an adapter makes of its base."""

from collections.abc import Mapping

import numpy as np

from launcher.checkpoints.adapters.adapter import Adapter
from launcher.checkpoints.adapters.lora import merge_lora
from launcher.checkpoints.adapters.soft_prompt import add_soft_prompt
from launcher.checkpoints.tensor import Box, Tensor, sliceable
from launcher.config.fields import Config
from launcher.spec import ModelSpec


def adapted(
    adapter: Adapter, spec: ModelSpec, base: Mapping[str, Tensor], config: Config
) -> tuple[ModelSpec, dict[str, Tensor]]:
    """The description and the canonical tensors of a base with an adapter. `config` is the base's."""
    if adapter.config.lora is None:
        return add_soft_prompt(adapter, spec, base)
    return merge_lora(adapter, spec, base, config.spec.tied_head)


def headers_of(spec: ModelSpec, config: Config, value_bytes: int) -> dict[str, Tensor]:
    """Tensors with shapes and no values, which stand for a base that is not downloaded."""

    def read(_box: Box) -> np.ndarray:
        raise AssertionError("a header has no values")

    dtype = config.half_type if value_bytes == 2 else "float32"
    return {name: sliceable(config.path, each.shape, dtype, read) for name, each in spec.tensors().items()}

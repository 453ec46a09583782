"""Prompt tuning: learnt vectors that come before each prompt's own embeddings. No weight of the base changes."""

from collections.abc import Mapping
from dataclasses import replace

from launcher.checkpoints.adapters.adapter import Adapter
from launcher.checkpoints.adapters.names import SOFT_PROMPT
from launcher.checkpoints.tensor import FLOAT_TYPES, Tensor
from launcher.errors import brief
from launcher.spec import ModelSpec


def add_soft_prompt(
    adapter: Adapter, spec: ModelSpec, base: Mapping[str, Tensor]
) -> tuple[ModelSpec, dict[str, Tensor]]:
    """A base's spec and canonical tensors, with an adapter's soft prompt."""
    count = adapter.config.virtual_tokens
    for name in adapter.tensors:
        if name != SOFT_PROMPT:
            raise adapter.misfit(f"prompt tuning has no place for {brief(name, 120)}")
    vectors = adapter.tensors[SOFT_PROMPT]
    if vectors.shape != (count, spec.width):
        needed = f"num_virtual_tokens and the base need {[count, spec.width]}"
        raise adapter.misfit(f"{SOFT_PROMPT} is {brief(list(vectors.shape))}, but {needed}")
    if vectors.dtype.name not in FLOAT_TYPES:
        raise adapter.misfit(f"{SOFT_PROMPT} is not {' or '.join(FLOAT_TYPES)}")
    if count >= spec.context:
        raise adapter.misfit(f"its {count} virtual tokens fill the context of {spec.context}")
    return replace(spec, virtual_tokens=count), {**base, "soft_prompt.weight": vectors.transposed()}

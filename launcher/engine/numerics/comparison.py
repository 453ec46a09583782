"""Runs the tiny models through the whole engine, and sets their log-probabilities against float64's."""

import math
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from launcher.checkpoints.tensor import sliceable
from launcher.config.families import FEATURES
from launcher.engine.loading import ModelLoader
from launcher.engine.numerics.tiny_models import tiny_spec, tiny_weights
from launcher.engine.outputs import Completion
from launcher.errors import DeviceError, LaunchError
from launcher.mesh.memory import FLOAT32, Footprint
from launcher.mesh.planner import Demand, Plan
from launcher.mesh.shapes import Work
from launcher.model.float64 import Float64Model
from launcher.runtime.lifetime import RUNTIME
from launcher.runtime.process_group import ProcessGroup
from launcher.sampling_params import SamplingDefaults
from launcher.spec import Family, ModelSpec
from launcher.tokenizer.vocabulary import Vocabulary

# The most that any log-probability may be off by: a few times what rounding costs the XLA kernels on a CPU. `auto`
# leaves more room, for a device's own exp and tanh, but less than products in bfloat16 would take.
TOLERANCES = {"auto": 1e-3, "float16": 0.02, "bfloat16": 0.1, "int8": 0.3, "int4": 0.3}
# Each replica's prompts. The first decodes across the end of a page. Together they need one compiled size for their
# prefill, and one for all their decode steps.
_PROMPT_LENGTHS = (60, 70, 66, 3)
_NEW_TOKENS = 8


@dataclass(frozen=True)
class Comparison:
    """How far one family's model is from float64, at one precision."""

    family: Family
    precision: str
    error: float  # the largest, of a log-probability; infinite if a result is not a number

    @property
    def passes(self) -> bool:
        return self.error <= TOLERANCES[self.precision]

    def __str__(self) -> str:
        subject = f"a tiny {self.family} at precision {self.precision}"
        if math.isinf(self.error):
            return f"{subject} gives logits that are not finite"
        return f"{subject} is {self.error:.2g} from float64, where {TOLERANCES[self.precision]:g} is allowed"


def tiny_demand(spec: ModelSpec, precision: str, replicas: int = 1) -> Demand:
    footprint = Footprint(spec, dict.fromkeys(spec.tensors(), FLOAT32), precision)
    work = Work(replicas * len(_PROMPT_LENGTHS), max(_PROMPT_LENGTHS) + _NEW_TOKENS, scoring=True)
    return Demand(footprint, work, spec.context)


def compare_families(plan: Plan, devices: list[Any], precision: str, group: ProcessGroup) -> list[Comparison]:
    return [compare(family, plan, devices, precision, group) for family in FEATURES]


def compare(family: Family, plan: Plan, devices: list[Any], precision: str, group: ProcessGroup) -> Comparison:
    """Runs a family's tiny model on a plan's mesh. Every process of the group must call this."""
    spec = tiny_spec(family, plan.mesh.model)
    weights = tiny_weights(spec, precision)
    tensors = {name: sliceable(Path(), each.shape, each.dtype, each.__getitem__) for name, each in weights.items()}
    tiny_plan = replace(plan, demand=tiny_demand(spec, precision, plan.mesh.data))
    vocabulary = Vocabulary(spec.vocab_size, spec.vocab_size, (), None)
    loader = ModelLoader(tiny_plan, devices, tensors, vocabulary, group)
    with RUNTIME.in_use():
        model = loader.model(loader.plain(), SamplingDefaults())

    random = np.random.default_rng(0)
    prompts = [random.integers(spec.vocab_size, size=length).tolist() for length in _PROMPT_LENGTHS]
    try:
        completions = model.generate(
            prompts * plan.mesh.data, max_new_tokens=_NEW_TOKENS, temperature=0, logprobs=True, no_speculation=True
        )
    except DeviceError:
        raise
    except LaunchError:  # the engine refuses logits that are not finite
        return Comparison(family, precision, math.inf)
    reference = cache(Float64Model(spec, weights).logprobs)  # replicas should repeat each other
    errors = [_error(each, reference((*each.prompt_tokens, *each.tokens))) for each in completions]
    return Comparison(family, precision, max(errors))


def _error(completion: Completion, expected: np.ndarray) -> float:
    """The largest error of a greedy completion, given the log-probabilities that should follow each of its tokens."""
    assert completion.prompt_logprobs is not None and completion.logprobs is not None
    followers = [*completion.prompt_tokens[1:], *completion.tokens]
    of_followers = expected[np.arange(len(followers)), followers]
    differences = np.abs(np.array([*completion.prompt_logprobs, *completion.logprobs]) - of_followers)
    if not np.isfinite(differences).all():
        return math.inf
    # A token that wins by rounding is behind the likeliest by no more than the errors of the two.
    behind = (expected[:-1].max(1) - of_followers)[-len(completion.tokens) :]
    return float(max(differences.max(), behind.max() / 2))

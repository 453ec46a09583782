"""The checks for runs that generate nothing, and that hold their weights in another way."""

from dataclasses import dataclass, replace
from functools import cached_property

from launcher.checkpoints.tensor import Tensor, same_values
from launcher.mesh.memory import FLOAT32, Footprint
from launcher.mesh.paired_memory import PairedFootprint
from launcher.preflight.stages import Preflight
from launcher.sampling_params import SamplingDefaults
from launcher.spec import ModelSpec


@dataclass(frozen=True)
class _WithoutSampling(Preflight):
    @cached_property
    def sampling_defaults(self) -> SamplingDefaults:
        """No defaults: the model's own settings change nothing here, so none is taken or refused."""
        return SamplingDefaults()


@dataclass(frozen=True)
class ScoringPreflight(_WithoutSampling):
    against: str | None = None  # the precision of a second copy, which the plan must have room for

    @property
    def precisions(self) -> list[str]:
        return [self.run.precision] if self.against is None else [self.run.precision, self.against]

    def footprint(self, *, fetch: bool) -> Footprint:
        first = super().footprint(fetch=fetch)
        return first if self.against is None else PairedFootprint(first, first.at_precision(self.against))


@dataclass(frozen=True)
class FlaxPreflight(_WithoutSampling):
    """Parameters are float32, whatever the checkpoint's type and the precision."""

    def footprint(self, *, fetch: bool) -> Footprint:
        spec = super().footprint(fetch=fetch).spec
        return _Float32Footprint(spec, dict.fromkeys(spec.tensors(), FLOAT32), "auto")

    @property
    def precision_advice(self) -> None:
        return None


class _Float32Footprint(Footprint):
    def at_precision(self, precision: str) -> Footprint:
        """The same sizes, so that no narrower precision is advised."""
        return self


def with_head_tied(preflight: Preflight) -> tuple[ModelSpec, dict[str, Tensor]]:
    """The spec and the tensors, without an output head that only repeats the embedding that the config ties it to."""
    spec = preflight.spec
    tensors = dict(preflight.tensors)
    tables = (tensors[f"{table}.weight"].transposed() for table in ("head", "embedding"))
    if preflight.config.spec.tied_head and not spec.tied_head and same_values(*tables):
        spec = replace(spec, tied_head=True)
        del tensors["head.weight"]
    return spec, tensors

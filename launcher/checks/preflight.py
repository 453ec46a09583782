"""Everything that a run settles before JAX starts."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from launcher.checkpoints.search import NoWeights
from launcher.checkpoints.source import Source, find_config, find_source
from launcher.checkpoints.tensor import Tensor
from launcher.checks.configs import agreed_spec
from launcher.checks.fit import fitting_plan
from launcher.checks.gate import admit
from launcher.checks.gpu import describe_users
from launcher.checks.prompts import PromptRules, Vocabulary
from launcher.checks.tensors import match_tensors
from launcher.checks.vocabulary import find_vocabulary
from launcher.config.fields import Config
from launcher.devices.device import Device
from launcher.devices.host import Host
from launcher.devices.request import DeviceRequest
from launcher.errors import BusyError, DeviceError, InputError
from launcher.mesh.axes import MeshShape
from launcher.mesh.memory import Footprint
from launcher.mesh.planner import Demand, Plan
from launcher.mesh.shapes import Work
from launcher.options import Generation, ModelOptions, RunOptions
from launcher.spec import ModelSpec

log = logging.getLogger(__name__)

T = TypeVar("T")
_SECONDS_BETWEEN_LOOKS = 0.5


@dataclass(frozen=True)
class Preflight:
    """Each stage runs on first use, so that weights on the hub are fetched only once all else is in order."""

    model: ModelOptions
    run: RunOptions
    weights_optional: bool = False  # a plan uses those on this machine, and otherwise the config alone

    @cached_property
    def source(self) -> Source:
        return find_source(self.model, local_only=self.weights_optional)

    @cached_property
    def has_source(self) -> bool:
        try:
            return bool(self.source)
        except NoWeights as absence:
            if not self.weights_optional:
                raise
            log.info("planning from the config alone: %s", absence)
            return False

    @cached_property
    def config(self) -> Config:
        return find_config(self.model)

    @cached_property
    def _matched(self) -> tuple[ModelSpec, dict[str, Tensor]]:
        return match_tensors(self.source, agreed_spec(self.source))

    @property
    def spec(self) -> ModelSpec:
        return self._matched[0]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self._matched[1]

    @cached_property
    def early_spec(self) -> ModelSpec:
        """The description, as far as it can be known without a download."""
        if not self.has_source:
            return self.config.spec
        if not self.source.is_on_hub:
            return self.spec
        saved = self.source.saved_config or self.config
        return replace(agreed_spec(self.source), vocab_size=saved.spec.vocab_size)

    @cached_property
    def context(self) -> int:
        longest = self.early_spec.context
        if (self.run.context or 0) > longest:
            raise InputError(f"--context {self.run.context} is longer than the model's. Use {longest} or less.")
        return self.run.context or longest

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return find_vocabulary(self.source, self.early_spec.vocab_size)

    def prompt_rules(self, generation: Generation) -> PromptRules:
        return PromptRules(self.vocabulary, self.context, generation)

    def demand(self, work: Work, *, fetch: bool) -> Demand:
        """Until the weights are read, their stored type is the bound, unless the config records a narrower one."""
        spec, is_own = self.early_spec, self.model.checkpoint is None and self.model.revision is None
        most_bytes = self.config.exact_bytes if is_own else 8
        described = (self.has_source and self.source.saved_config) or self.config
        stored: dict[str, int] = defaultdict(lambda: min(described.stored_bytes, most_bytes))
        if self.has_source and (fetch or self.source.checkpoint.is_downloaded()):
            if self.spec.vocab_size != spec.vocab_size:
                folder = self.tensors["embedding.weight"].file.parent
                raise InputError(
                    f"{self.source.checkpoint} has {self.spec.vocab_size} tokens, but its config says "
                    f"{spec.vocab_size}. Give its folder as --config, which trusts the tensors: {folder}"
                )
            spec, stored = (
                self.spec,
                {name: min(tensor.dtype.itemsize, most_bytes) for name, tensor in self.tensors.items()},
            )
        return Demand(Footprint(spec, stored, self.run.precision), work, self.context, self.run.batch, self._mesh())

    def check_devices(self) -> None:
        """Refuses broken devices before anything slow happens. Busy ones pass if we may wait for them."""
        self._mesh()
        with contextlib.suppress(*[BusyError] if self.run.wait else []):
            admit(Host(), DeviceRequest.parse(self.run.devices))

    def plan(self, work: Work | None = None) -> Plan:
        """Work that is not yet known is planned as one batch of the full context, or failing that as it fits."""

        def plan_on(host: Host, devices: tuple[Device, ...]) -> Plan:
            known = work or Work(self.run.batch or 1, self.context)
            if not self.source.checkpoint.is_downloaded():  # spares the download of a model that cannot fit
                self.fit(host, devices, self.demand(replace(known, longest=1), fetch=False))
            with contextlib.suppress(*[] if work else [DeviceError]):
                return self.fit(host, devices, self.demand(known, fetch=True))
            return self.fit(host, devices, self.demand(replace(known, longest=1), fetch=True))

        return self.on_free_devices(plan_on)

    def on_free_devices(self, use: Callable[[Host, tuple[Device, ...]], T]) -> T:
        """Calls `use` with devices that have just passed their checks, waiting while either finds them busy."""
        self.vocabulary  # noqa: B018 - a mistake in the files should not surface only after the wait
        deadline, announced = time.monotonic() + self.run.wait, False
        while True:
            host = Host()
            try:
                admission = admit(host, DeviceRequest.parse(self.run.devices))
                result = use(host, admission.devices)
            except BusyError as error:
                if (left := deadline - time.monotonic()) <= 0:
                    raise
                if not announced:
                    log.warning("waiting up to %g s: %s", self.run.wait, str(error).partition("\n")[0])
                    announced = True
                time.sleep(min(left, _SECONDS_BETWEEN_LOOKS))
                continue
            for notice in admission.notices:
                log.warning("%s", notice)
            return result

    @staticmethod
    def fit(host: Host, devices: tuple[Device, ...], demand: Demand) -> Plan:
        """Raises BusyError if only other processes' memory is in the way."""
        try:
            return fitting_plan(demand, devices).plan
        except DeviceError as error:
            cards = [host.nvidia.visible[device.index] for device in devices if device.backend == "cuda"]
            if not any(card.users for card in cards):
                raise
            fitting_plan(demand, [replace(each, free_bytes=each.memory_bytes) for each in devices])
            raise BusyError(f"{describe_users(cards)}\n{error}\n--wait SECONDS waits for the memory.") from None

    def _mesh(self) -> MeshShape | None:
        return None if self.run.mesh is None else MeshShape.parse(self.run.mesh)

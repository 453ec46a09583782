"""Everything that a run settles before JAX starts."""

import contextlib
import logging
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, partial

from tokenizers import Tokenizer

from launcher.checkpoints.source import Source, find_source
from launcher.checkpoints.tensor import Tensor
from launcher.checkpoints.tokenizer import END_OF_TEXT, count_real_tokens
from launcher.checks.gate import admit
from launcher.checks.gpu import describe_users
from launcher.checks.prompts import PromptRules, Vocabulary
from launcher.checks.tensors import match_tensors
from launcher.devices.device import Device
from launcher.devices.host import Host
from launcher.devices.request import DeviceRequest
from launcher.errors import BusyError, DeviceError, InputError
from launcher.mesh.axes import MeshShape
from launcher.mesh.planner import Plan, make_plan
from launcher.options import Generation, ModelOptions, RunOptions
from launcher.spec import ModelSpec

log = logging.getLogger(__name__)

_LIBRARY_DEFAULT_END = (50256,)
_SECONDS_BETWEEN_LOOKS = 0.5


@dataclass(frozen=True)
class Preflight:
    """Each stage runs on first use, so that weights on the hub are fetched only once all else is in order."""

    model: ModelOptions
    run: RunOptions

    @cached_property
    def source(self) -> Source:
        return find_source(self.model)

    @cached_property
    def _matched(self) -> tuple[ModelSpec, dict[str, Tensor]]:
        return match_tensors(self.source)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self._matched[1]

    @cached_property
    def early_spec(self) -> ModelSpec:
        """The description, as far as it can be known without a download."""
        source = self.source
        return self._matched[0] if source.is_local else (source.saved_config or source.config).spec

    @cached_property
    def context(self) -> int:
        longest = self.early_spec.context
        if (self.run.context or 0) > longest:
            raise InputError(f"--context {self.run.context} is longer than the model's. Use {longest} or less.")
        return self.run.context or longest

    @cached_property
    def vocabulary(self) -> Vocabulary:
        size = self.early_spec.vocab_size
        tokenizer = self.source.find_tokenizer(size)
        ends = tuple(token for token in self._end_tokens(tokenizer) if token < size)
        real_size = size if tokenizer is None else min(size, count_real_tokens(tokenizer))
        return Vocabulary(size, max([real_size, *(token + 1 for token in ends)]), ends, tokenizer)

    def prompt_rules(self, generation: Generation) -> PromptRules:
        return PromptRules(self.vocabulary, self.context, generation)

    def check_devices(self) -> None:
        """Refuses broken devices before anything slow happens. Busy ones pass if we may wait for them."""
        self._mesh()
        with contextlib.suppress(*[BusyError] if self.run.wait else []):
            admit(Host(), DeviceRequest.parse(self.run.devices))

    def plan(self, longest: int | None = None) -> Plan:
        """For sequences of up to `longest` tokens, if that is known, on devices that have just passed their checks."""
        self.vocabulary  # noqa: B018 - a mistake in the files should not surface only after the wait
        deadline, announced = time.monotonic() + self.run.wait, False
        while True:
            host = Host()
            try:
                admission = admit(host, DeviceRequest.parse(self.run.devices))
                plan = self.plan_on(host, admission.devices, longest, fetch=True)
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
            return plan

    def plan_on(self, host: Host, devices: tuple[Device, ...], longest: int | None, *, fetch: bool) -> Plan:
        """Raises BusyError if only other processes' memory is in the way."""
        try:
            return self._fit(devices, longest, fetch)
        except DeviceError as error:
            cards = [host.nvidia.visible[device.index] for device in devices if device.backend == "cuda"]
            if not any(card.users for card in cards):
                raise
            self._fit(tuple(replace(each, free_bytes=each.memory_bytes) for each in devices), longest, fetch=False)
            raise BusyError(f"{describe_users(cards)}\n{error} --wait SECONDS waits for the memory.") from None

    def _fit(self, devices: tuple[Device, ...], longest: int | None, fetch: bool) -> Plan:
        source = self.source
        plan_for = partial(
            make_plan, devices=devices, mesh=self._mesh(), batch=self.run.batch, context=self.context, longest=longest
        )
        narrowest: dict[str, int] = defaultdict(lambda: 2)
        if not source.checkpoint.is_on_disk():
            best_case = plan_for(self.early_spec, narrowest)  # spares the download of a model that cannot fit
            if not fetch:
                return best_case
        spec, tensors = self._matched
        if spec.vocab_size != self.vocabulary.size:
            raise InputError(
                f"{source.checkpoint} has {spec.vocab_size} tokens, but its config says {self.vocabulary.size}. "
                f"Give its folder as --config, which trusts the tensors: {tensors['embedding.weight'].file.parent}"
            )
        if source.config.exact_dtype and self.model.checkpoint is None and self.model.revision is None:
            return plan_for(spec, narrowest)
        return plan_for(spec, {name: tensor.dtype.itemsize for name, tensor in tensors.items()})

    def _mesh(self) -> MeshShape | None:
        return None if self.run.mesh is None else MeshShape.parse(self.run.mesh)

    def _end_tokens(self, tokenizer: Tokenizer | None) -> tuple[int, ...]:
        configs = filter(None, (self.source.config, self.source.saved_config))
        stated = next((config.end_tokens for config in configs if config.end_tokens is not None), _LIBRARY_DEFAULT_END)
        # transformers writes GPT-2's id into the configs of models with tokenizers of their own.
        if stated == _LIBRARY_DEFAULT_END and tokenizer and (own := tokenizer.token_to_id(END_OF_TEXT)) is not None:
            return (own,)
        return stated

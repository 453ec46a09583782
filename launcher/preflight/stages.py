"""What a run learns from the model's files before JAX starts."""

import logging
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from launcher.checkpoints.generation_config import find_generation_config
from launcher.checkpoints.search import NoWeights
from launcher.checkpoints.source import Place, Source, config_at, find_source, locate_config
from launcher.checkpoints.tensor import Tensor
from launcher.config.fields import Config
from launcher.config.generation import GenerationConfig
from launcher.errors import InputError, Option
from launcher.mesh.axes import MeshShape
from launcher.mesh.memory import Footprint
from launcher.mesh.planner import Demand
from launcher.mesh.shapes import Work
from launcher.options import ModelOptions, RunOptions
from launcher.preflight.configs import agreed_spec
from launcher.preflight.tensors import match_tensors
from launcher.sampling_params import SamplingDefaults, SamplingParams
from launcher.spec import ModelSpec
from launcher.tokenizer.input_processor import InputProcessor
from launcher.tokenizer.loading import SavedTokenizer
from launcher.tokenizer.search import describe_vocabulary, find_tokenizer
from launcher.tokenizer.vocabulary import Vocabulary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preflight:
    """A model's config, tensors and tokenizer, checked against each other and the options.

    Each stage runs on first use, so that weights on the hub are fetched only once all else is in order.
    """

    model: ModelOptions
    run: RunOptions
    weights_optional: bool = False  # a plan uses those on this machine, and otherwise the config alone

    @cached_property
    def _named(self) -> Place:
        return locate_config(self.model)

    @cached_property
    def _named_config(self) -> Config | None:
        return config_at(self._named)

    @cached_property
    def source(self) -> Source:
        return find_source(self.model, self._named, self._named_config, local_only=self.weights_optional)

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
        """The config. The weights are looked at only if they are needed to find it."""
        return self._named_config or self.source.config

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
        """The model's spec, as far as it can be known without a download."""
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
            asked = Option("context", self.run.context)
            raise InputError(asked, f" is longer than the model's. Use {longest} or less.")
        return self.run.context or longest

    @cached_property
    def generation_config(self) -> GenerationConfig:
        return find_generation_config(self.source)

    @cached_property
    def sampling_defaults(self) -> SamplingDefaults:
        self.generation_config.require_computed()
        return self.generation_config.defaults()

    @cached_property
    def saved_tokenizer(self) -> SavedTokenizer | None:
        return find_tokenizer(self.source, self.early_spec.vocab_size)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        size = self.early_spec.vocab_size
        return describe_vocabulary(self.source, size, self.saved_tokenizer, self.generation_config)

    @cached_property
    def mesh(self) -> MeshShape | None:
        return None if self.run.mesh is None else MeshShape.parse(self.run.mesh)

    @property
    def full_batch(self) -> Work:
        return Work(self.run.batch or 1, self.context)

    def input_processor(self, params: SamplingParams) -> InputProcessor:
        return InputProcessor(self.vocabulary, self.context, params, self.sampling_defaults.new_tokens)

    def demand(self, work: Work, *, fetch: bool) -> Demand:
        """What the planner needs to know for this work. With `fetch`, it downloads the weights to be exact."""
        spec = self.early_spec
        # Until the weights are read, their stored type is the bound, unless their own config records a narrower one.
        has_own_weights = self.model.checkpoint is None and self.model.revision is None
        most_bytes = self.config.exact_bytes if has_own_weights else 8
        saved = self.source.saved_config if self.has_source else None
        described = saved or self.config
        stored: dict[str, int] = defaultdict(lambda: min(described.stored_bytes, most_bytes))
        if self.has_source and (fetch or self.source.checkpoint.is_downloaded()):
            if self.spec.vocab_size != spec.vocab_size:
                folder = self.tensors["embedding.weight"].file.parent
                raise InputError(
                    f"{self.source.checkpoint} has {self.spec.vocab_size} tokens, but its config says "
                    f"{spec.vocab_size}. Give its folder as ",
                    Option("config"),
                    f", which trusts the tensors: {folder}",
                )
            spec = self.spec
            stored = {name: min(tensor.dtype.itemsize, most_bytes) for name, tensor in self.tensors.items()}
        footprint = Footprint(spec, stored, self.run.precision)
        return Demand(footprint, work, self.context, self.run.batch, self.mesh)

"""What a run learns from the model's files before JAX starts."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property

from launcher.checkpoints.adapters.adapter import Adapter
from launcher.checkpoints.adapters.apply import adapted, headers_of
from launcher.checkpoints.adapters.search import NamedModel, locate_model
from launcher.checkpoints.generation_config import find_generation_config
from launcher.checkpoints.identity import strong_version
from launcher.checkpoints.search import NoWeights
from launcher.checkpoints.source import Source
from launcher.checkpoints.tensor import Tensor
from launcher.config.fields import Config
from launcher.config.generation import GenerationConfig
from launcher.errors import InputError, LaunchError, Option
from launcher.mesh.axes import MeshShape
from launcher.mesh.memory import Footprint
from launcher.mesh.planner import Demand
from launcher.mesh.shapes import Work
from launcher.options import ModelOptions, RunOptions
from launcher.preflight.configs import agreed_spec
from launcher.preflight.float16_branch import smaller_download
from launcher.preflight.quantization import advise_precision, quantized_bits
from launcher.preflight.tensors import match_tensors
from launcher.sampling_params import SamplingDefaults, SamplingParams
from launcher.spec import ModelSpec
from launcher.tokenizer.input_processor import InputProcessor
from launcher.tokenizer.loading import SavedTokenizer
from launcher.tokenizer.search import describe_vocabulary, find_tokenizer
from launcher.tokenizer.vocabulary import Vocabulary
from launcher.util.cache import fingerprint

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
    def _named(self) -> NamedModel:
        return locate_model(self.model)

    @cached_property
    def source(self) -> Source:
        source = self._named.find_source(local_only=self.weights_optional)
        return smaller_download(source, self.run.precision)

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
        return self._named.config or self.source.config

    @property
    def described(self) -> Config:
        """The config that knows the weights best: the one beside them, if there is one."""
        saved = self.source.saved_config if self.has_source else None
        return saved or self.config

    @property
    def adapter(self) -> Adapter | None:
        return self.source.adapter if self.has_source else self._named.adapter

    @cached_property
    def base(self) -> tuple[ModelSpec, dict[str, Tensor]]:
        """The spec and the tensors of the checkpoint, before any adapter."""
        return match_tensors(self.source, agreed_spec(self.source))

    @cached_property
    def _matched(self) -> tuple[ModelSpec, dict[str, Tensor]]:
        return adapted(self.adapter, *self.base, self.described) if self.adapter else self.base

    @property
    def spec(self) -> ModelSpec:
        return self._matched[0]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self._matched[1]

    @cached_property
    def early_spec(self) -> ModelSpec:
        """The model's spec, as far as it can be known without a download."""
        if self.has_source and not self.source.can_wait_for_weights:
            return self.spec
        spec, _ = self._expected
        return spec

    @cached_property
    def _expected(self) -> tuple[ModelSpec, dict[str, Tensor]]:
        """The spec and the headers that the configs promise. An adapter is checked before its base is fetched."""
        spec = self.config.spec
        if self.has_source:
            spec = replace(agreed_spec(self.source), vocab_size=self.described.spec.vocab_size)
        headers = headers_of(spec, self.described, min(self.described.stored_bytes, self._exact_bytes))
        if self.adapter is None or self.adapter.is_inside_base:
            return spec, headers
        return adapted(self.adapter, spec, headers, self.described)

    @property
    def _exact_bytes(self) -> int:
        """The bytes that hold each of the base's weights, if its own config records fewer than its file takes."""
        options = self._named.options
        has_own_weights = options.checkpoint is None and options.revision is None
        return self.config.exact_bytes if has_own_weights else 4

    @cached_property
    def context(self) -> int:
        longest = self.early_spec.context
        if (self.run.context or 0) > longest:
            asked = Option("context", self.run.context)
            raise InputError(asked, f" is longer than the model's. Use {longest} or less.")
        virtual = self.early_spec.virtual_tokens
        if self.run.context and self.run.context <= virtual:
            asked = Option("context", self.run.context)
            raise InputError(asked, f" has no room beside the soft prompt's {virtual} tokens. Use more.")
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
        described = describe_vocabulary(self.source, size, self.saved_tokenizer, self.generation_config)
        return replace(described, virtual_tokens=self.adapter.config.virtual_tokens if self.adapter else 0)

    def weights_identity(self) -> str | None:
        """A digest of all that decides the weights and the text that they write, or None if no version is trusted."""
        version = strong_version(self.source)
        if version is None:
            return None
        # An adapter's merge asks the config whether the head is tied, which the matched specs no longer say.
        specs = self.described.spec, self.base[0], self.spec
        types = sorted((name, tensor.dtype.name) for name, tensor in self.tensors.items())
        tokens = self.vocabulary.real_size, self.vocabulary.end_tokens, self.vocabulary.start_tokens
        return fingerprint(version, specs, types, tokens)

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
        footprint = self.footprint(fetch=fetch)
        return Demand(footprint, work, self.context, self.run.batch, self.mesh, stored_type=self._stored_type(fetch))

    def _stored_type(self, fetch: bool) -> str:
        """The type of a typical matrix, or the narrower one that its config records as exact."""
        _, tensors = self._best_known(fetch)
        dtype = tensors["layers.0.mlp_out.weight"].dtype
        return self.config.half_type if self._exact_bytes < dtype.itemsize else dtype.name

    def _best_known(self, fetch: bool) -> tuple[ModelSpec, dict[str, Tensor]]:
        """The spec and the tensors if they are here or may be fetched, and otherwise what the config expects."""
        if self.has_source and (fetch or self.source.checkpoint.is_downloaded()):
            self._require_expected_vocabulary()
            return self._matched
        return self._expected

    def footprint(self, *, fetch: bool) -> Footprint:
        spec, tensors = self._best_known(fetch)
        stored = {name: min(tensor.dtype.itemsize, self._exact_bytes) for name, tensor in tensors.items()}
        if self.adapter and self._exact_bytes < 4:  # a merged matrix needs all of float32, whatever its base did
            _, headers = self._expected
            stored |= {name: 4 for name, header in headers.items() if header.dtype.itemsize == 4}
        return Footprint(spec, stored, self.run.precision)

    @property
    def precision_advice(self) -> LaunchError | None:
        """What `auto` costs for weights that are known, with no download, to be stored quantised."""
        is_at_hand = self.has_source and self.source.checkpoint.is_downloaded()
        bits = quantized_bits(self.tensors.values()) if is_at_hand else self.described.quantized_bits
        if bits is None or self.run.precision != "auto":
            return None
        return advise_precision(bits, self.footprint(fetch=False))

    def _require_expected_vocabulary(self) -> None:
        if self.spec.vocab_size != self.early_spec.vocab_size:
            folder = self.tensors["embedding.weight"].file.parent
            raise InputError(
                f"{self.source.checkpoint} has {self.spec.vocab_size} tokens, but its config says "
                f"{self.early_spec.vocab_size}. Give its folder as ",
                Option("config"),
                f", which trusts the tensors: {folder}",
            )

"""A model on its way to another format."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from operator import itemgetter

import numpy as np

from launcher.checkpoints.computed import plus_column
from launcher.checkpoints.keeping import keeping_reads
from launcher.checkpoints.tensor import Piece, Tensor, rounded
from launcher.config.fields import Config
from launcher.config.generation import GenerationConfig
from launcher.errors import InputError
from launcher.spec import ModelSpec
from launcher.tokenizer.loading import SavedTokenizer

Encode = Callable[[str, np.ndarray], np.ndarray]  # from a tensor's name and some of its rows
_RUNS_AHEAD = 3


@dataclass(frozen=True)
class _Run:
    """Some rows of a tensor, ready to be written."""

    name: str
    count: int  # of weights
    values: np.ndarray
    # What they came from, so that a matrix that was read whole serves its next runs.
    pieces: list[Piece]
    kept: list[np.ndarray]


@dataclass(frozen=True)
class Export:
    spec: ModelSpec
    tensors: Mapping[str, Tensor]  # by canonical name
    config: Config
    saved_tokenizer: SavedTokenizer | None
    end_tokens: tuple[int, ...]
    name: str  # of the output
    step: int | None
    dtype: str | None  # None rounds nothing
    shards: int | None
    generation_config: GenerationConfig = field(default_factory=GenerationConfig)
    on_written: Callable[[int], None] = lambda _: None  # with a count of values

    def require(self, target: str, dtypes: tuple[str, ...], lacks: Mapping[str, object]) -> None:
        """Refuses what the target cannot hold. `lacks` maps each such feature to whether this model has it."""
        spec = self.spec
        everywhere = {
            "rezero": spec.rezero,
            "macaron layers": spec.macaron,
            "layers without attention": 0 in spec.windows,
            "an output layer with no norm before it (no_weight_tie)": not spec.final_norm,
            "rotary positions in GPT-Neo": spec.rotary_dims and spec.family == "gpt-neo",
        }
        if needed := [feature for feature, present in {**lacks, **everywhere}.items() if present]:
            raise InputError(
                f"{target} cannot express this model: it lacks {'; '.join(needed)}. launch predict runs it as it is."
            )
        if self.dtype not in (None, *dtypes):
            raise InputError(f"--dtype {self.dtype} is not for {target}. Use one of: {', '.join(dtypes)}.")

    def with_embedding_bias_folded(self) -> "Export":
        """The model with its embedding's bias added to the table, in float32, as a run would have added it."""
        tensors = dict(self.tensors)
        bias = tensors.pop("embedding.bias", None)
        if bias and bias.read().any():
            tensors["embedding.weight"] = plus_column(tensors["embedding.weight"], bias)
        return replace(self, tensors=tensors, spec=replace(self.spec, embedding_bias=False))

    def with_two_norms(self) -> "Export":
        """The model with a copy of each block's shared norm for its MLP, as other programs' GPT-NeoX needs."""
        if not self.spec.shared_norm:
            return self
        copies = {
            name.replace("attention_norm", "mlp_norm"): tensor
            for name, tensor in self.tensors.items()
            if "attention_norm" in name
        }
        return replace(self, tensors={**self.tensors, **copies}, spec=replace(self.spec, shared_norm=False))

    def type_of(self, tensor: Tensor) -> np.dtype:
        """The type that a tensor is written in. A count, such as mesh-transformer-jax's step, keeps its own."""
        return np.dtype(self.dtype if self.dtype and tensor.dtype.kind != "i" else tensor.dtype)

    def chunks(self, tensors: Mapping[str, Tensor], encode: Encode | None = None) -> Iterator[Iterator[np.ndarray]]:
        """For each tensor, its rows in runs: in `type_of`'s type, unless `encode` is given.

        Threads prepare the next few runs while the caller writes one.
        """

        def prepare(name: str, chunk: Tensor) -> _Run:
            with keeping_reads() as kept:
                pieces = chunk.pieces()
            values = np.atleast_1d(chunk.in_rows(pieces))
            encoded = encode(name, values) if encode else rounded(values, self.type_of(chunk).name, name)
            return _Run(name, math.prod(chunk.shape), encoded, pieces, kept)

        def in_order() -> Iterator[tuple[str, np.ndarray]]:
            with ThreadPoolExecutor(_RUNS_AHEAD) as pool:
                runs = ((name, chunk) for name, tensor in tensors.items() for chunk in tensor.chunks())
                jobs = (pool.submit(copy_context().run, prepare, name, chunk) for name, chunk in runs)
                started = deque(islice(jobs, _RUNS_AHEAD))
                while started:
                    run = started.popleft().result()
                    yield run.name, run.values
                    self.on_written(run.count)
                    run = replace(run, values=np.empty(0), pieces=[])  # its downloads live until the next has read
                    started += islice(jobs, 1)

        for _, runs_of_one in groupby(in_order(), key=itemgetter(0)):
            yield (values for _, values in runs_of_one)

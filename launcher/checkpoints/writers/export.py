"""A model on its way to another format."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from operator import itemgetter

import numpy as np

from launcher.checkpoints.tensor import Piece, Tensor, rounded, sliceable
from launcher.config.fields import Config
from launcher.config.generation import GenerationConfig
from launcher.errors import InputError
from launcher.spec import ModelSpec
from launcher.tokenizer.loading import SavedTokenizer

FLOAT_TYPES = ("float32", "bfloat16", "float16")
Encode = Callable[[str, np.ndarray], np.ndarray]  # from a tensor's name and some of its rows
_RUNS_AHEAD = 3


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
        """`lacks` maps each thing that the target cannot express to whether this model has it."""
        spec = self.spec
        everywhere = {
            "rezero": spec.rezero,
            "macaron layers": spec.macaron,
            "layers without attention": 0 in spec.windows,
            "an output layer with no norm before it (no_weight_tie)": not spec.final_norm,
            "rotary positions outside GPT-J": spec.rotary_dims and spec.family != "gpt-j",
        }
        if needed := [feature for feature, present in {**lacks, **everywhere}.items() if present]:
            raise InputError(
                f"{target} cannot express this model: it lacks {'; '.join(needed)}. launch predict runs it as it is."
            )
        if self.dtype not in (None, *dtypes):
            raise InputError(f"--dtype {self.dtype} is not for {target}. Use one of: {', '.join(dtypes)}.")

    def with_shift_folded(self) -> "Export":
        """Into the embedding, in float32: the sum that the model would have computed."""
        tensors = dict(self.tensors)
        if (shift := tensors.pop("embedding.bias", None)) and (values := shift.read().astype(np.float32)).any():
            table = tensors["embedding.weight"]
            tensors["embedding.weight"] = sliceable(
                table.file,
                table.shape,
                np.float32,
                lambda box: table[box].read().astype(np.float32) + values[box[0], None],
            )
        return replace(self, tensors=tensors, spec=replace(self.spec, embedding_bias=False))

    def type_of(self, tensor: Tensor) -> np.dtype:
        """A count, such as mesh-transformer-jax's step, keeps its own."""
        return np.dtype(self.dtype if self.dtype and tensor.dtype.kind != "i" else tensor.dtype)

    def chunks(self, tensors: Mapping[str, Tensor], encode: Encode | None = None) -> Iterator[Iterator[np.ndarray]]:
        """For each tensor, its rows in runs: in `type_of`'s type, unless `encode` is given.

        Threads prepare the next few runs while the caller writes one.
        """

        def prepare(name: str, chunk: Tensor) -> tuple[np.ndarray, list[Piece]]:
            """The pieces come along to stay in memory: a matrix that was read whole then serves its next runs too."""
            pieces = chunk.pieces()
            values = np.atleast_1d(chunk.in_rows(pieces))
            return encode(name, values) if encode else rounded(values, self.type_of(chunk).name, name), pieces

        def in_order() -> Iterator[tuple[str, np.ndarray]]:
            with ThreadPoolExecutor(_RUNS_AHEAD) as pool:
                runs = ((name, chunk) for name, tensor in tensors.items() for chunk in tensor.chunks())
                jobs = ((name, math.prod(chunk.shape), pool.submit(prepare, name, chunk)) for name, chunk in runs)
                started = deque(islice(jobs, _RUNS_AHEAD))
                while started:
                    name, count, job = started.popleft()
                    yield name, job.result()[0]
                    started += islice(jobs, 1)
                    self.on_written(count)

        return ((values for _, values in own) for _, own in groupby(in_order(), itemgetter(0)))

"""Reads a checkpoint onto the mesh, as the transformer's weights."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from launcher.checkpoints.checksum import checks_deferred
from launcher.checkpoints.keeping import keeping_reads
from launcher.checkpoints.tensor import Tensor, same_values
from launcher.loader.matrices import MatrixLoader, Statistics
from launcher.loader.pipeline import Pipeline
from launcher.loader.placement import Placement
from launcher.mesh.axes import shard_slice
from launcher.mesh.memory import most_weights_loading
from launcher.model.assembly import QKV, WeightAssembler
from launcher.model.kernels import Kernels
from launcher.model.weights import Embedding, Weights
from launcher.runtime.process_group import ProcessGroup
from launcher.spec import ModelSpec

_FEWEST_MATRICES_AT_ONCE = 3  # one being read, one laid out, and one on its way to the devices


class WeightLoader(WeightAssembler):
    """Assembles the weights with a future in the place of each matrix, and waits for them."""

    def __init__(
        self,
        spec: ModelSpec,
        tensors: Mapping[str, Tensor],
        precision: str,
        placement: Placement,
        kernels: Kernels,
        group: ProcessGroup,
        statistics: Statistics | None = None,
    ) -> None:
        super().__init__(spec, tensors)
        self._tensors = tensors
        self._placement = placement
        self._group = group
        self._kernels = kernels
        self._pipeline = Pipeline(max(_FEWEST_MATRICES_AT_ONCE, kernels.loading_threads), most_weights_loading(spec))
        self._matrices = MatrixLoader(
            spec, tensors, precision, placement, kernels, group, self._pipeline, statistics or {}
        )

    @property
    def bytes_by_type(self) -> Counter[str]:
        """The size of the matrices in one replica of the model."""
        return sum(self._matrices.sizes, Counter())

    @property
    def names(self) -> dict[int, str]:
        """Once they are loaded, the name of each matrix, by the `id` of its `Linear`."""
        loaded = {name: future.result() for name, future in self._matrices.started.items()}
        return {id(each.linear if isinstance(each, Embedding) else each): name for name, each in loaded.items()}

    def load(self, on_progress: Callable[[float], None]) -> Weights:
        with checks_deferred(), self._pipeline:
            weights: Weights = jax.tree.map(_loaded, self.assemble(on_progress))
        on_progress(1)
        return weights

    def _embedding_and_head(self) -> tuple[Any, Any]:
        """The two tables. The head is None if it is the embedding, or repeats it."""
        with keeping_reads() as compared:
            is_tied = self._spec.tied_head or all(self._group.gather(self._head_repeats_embedding()))
        embedding, head = self._tables(is_tied)
        last = head or embedding
        last.add_done_callback(lambda _: compared.clear())  # until then, what was compared serves the loading
        return embedding, head

    def _embedding(self, name: str, biases: Sequence[str] = ()) -> Any:
        return self._matrices.embedding(name, biases)

    def _linear(self, *names: str) -> Any:
        return self._matrices.linear(*names)

    def _head_repeats_embedding(self) -> bool:
        head = self._tensors["head.weight"].transposed()
        embedding = self._tensors["embedding.weight"].transposed()
        parts = [shard_slice(self._spec, "vocab", self._placement.shards, shard) for shard in self._placement.own]
        return all(same_values(head[part], embedding[part]) for part in parts)

    def _fuses_up_proj(self, layer: str) -> bool:
        """Whether the MLP's first matrix joins attention's, as one product of their common input.

        The CPU kernels fuse the activation instead. Where an adapter has widened some, joining would widen them all.
        """
        if not self._spec.shared_norm or self._kernels.is_dynamic:
            return False
        sizes = {self._tensors[f"{layer}.{part}.weight"].dtype.itemsize for part in (*QKV, "mlp_in")}
        return len(sizes) == 1

    def _float32(self, name: str) -> Any:
        return self._tensors[name].read().astype(np.float32)

    def _replicated(self, array: np.ndarray) -> Any:
        return self._placement.place(lambda _: array)


def _loaded(leaf: object) -> object:
    return leaf.result() if isinstance(leaf, Future) else leaf

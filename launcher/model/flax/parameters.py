"""The module's parameters: their shapes, how they lie on the mesh, and each device's `Weights` from them.

A parameter has the tensor's true shape. Zeros that make it divide among the devices are added in every call, so no
optimizer can change them, and a checkpoint does not depend on the mesh.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from launcher.mesh.axes import MESH_AXIS, MODEL, shard_size
from launcher.model.assembly import WeightAssembler
from launcher.model.weights import Embedding, Linear
from launcher.spec import ModelSpec, TensorSpec
from launcher.storage import STORAGES
from launcher.util.parameter_names import is_table, parameter_path


def parameter_specs(spec: ModelSpec) -> dict[str, TensorSpec]:
    """Each parameter's shape and logical axes, by its tensor's canonical name."""
    return {
        name: TensorSpec(tensor.shape[::-1], tensor.axes[::-1]) if is_table(name) else tensor
        for name, tensor in spec.tensors().items()
    }


def as_tree(by_canonical_name: Mapping[str, Any]) -> dict[str, Any]:
    """A value for each tensor, nested as the parameters are."""
    by_path = {parameter_path(name): value for name, value in by_canonical_name.items()}
    tree: dict[str, Any] = unflatten_dict(by_path)  # type: ignore[no-untyped-call]
    return tree


def parameter_sharding(parameter: TensorSpec, mesh: Mesh) -> NamedSharding:
    """A split along the axis that the transformer splits. JAX's shards are equal, so failing that, along another."""
    is_split = [MESH_AXIS[axis] is not None for axis in parameter.axes]
    dividing = [index for index, size in enumerate(parameter.shape) if size % mesh.shape[MODEL] == 0]
    if not any(is_split) or not dividing:
        return NamedSharding(mesh, PartitionSpec())
    chosen = max(dividing, key=is_split.__getitem__)
    return NamedSharding(mesh, PartitionSpec(*(MODEL if index == chosen else None for index in range(len(is_split)))))


def padded(values: Array, parameter: TensorSpec, spec: ModelSpec, shards: int) -> Array:
    """A parameter with the zeros that fill the last shards."""
    widths = []
    for axis, size in zip(parameter.axes, parameter.shape, strict=True):
        whole = shards * shard_size(spec, axis, shards) if MESH_AXIS[axis] else size
        widths.append((0, whole - size))
    return jnp.pad(values, widths) if widths else values


def block_partition(parameter: TensorSpec) -> PartitionSpec:
    """How a padded parameter is cut into the devices' blocks."""
    return PartitionSpec(*(MESH_AXIS[axis] for axis in parameter.axes))


class BlockAssembler(WeightAssembler):
    """Makes one device's weights from its blocks of the parameters, while the forward pass is traced."""

    def __init__(self, spec: ModelSpec, blocks: Mapping[str, Array], matrix_type: str) -> None:
        super().__init__(spec, blocks)
        self._tensors = {name: block.T if is_table(name) else block for name, block in blocks.items()}
        self._described = spec.tensors()
        self._storage = STORAGES[matrix_type]

    def _embedding_and_head(self) -> tuple[Any, Any]:
        return self._tables(self._spec.tied_head)

    def _embedding(self, name: str, biases: Sequence[str] = ()) -> Embedding:
        weight = self._tensors[f"{name}.weight"]
        return Embedding(self._as_linear(weight, self._bias(biases[0] if biases else None, weight)))

    def _linear(self, *names: str) -> Linear:
        weights = [self._tensors[f"{name}.weight"] for name in names]
        bias = jnp.concatenate([self._bias(name, weight) for name, weight in zip(names, weights, strict=True)])
        inputs, _ = self._described[f"{names[0]}.weight"].axes
        if MESH_AXIS[inputs]:  # the devices' results are summed, so only one adds the bias
            bias = jnp.where(jax.lax.axis_index(MODEL) == 0, bias, 0)
        return self._as_linear(jnp.concatenate(weights, axis=1), bias)

    def _float32(self, name: str) -> Array:
        return self._tensors[name]

    def _replicated(self, array: Any) -> Array:
        return jnp.asarray(array)

    def _bias(self, module: str | None, weight: Array) -> Array:
        """The module's bias, or zeros if the model lacks it."""
        return self._tensors.get(f"{module}.bias", jnp.zeros(weight.shape[1], jnp.float32))

    def _as_linear(self, weight: Array, bias: Array) -> Linear:
        return Linear(weight.astype(self._storage.name), bias, weight.shape[0], weight.shape[1], self._storage)

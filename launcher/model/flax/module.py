"""The `flax.linen` module, which runs the one transformer on its parameters."""

from collections.abc import Mapping
from functools import partial, reduce
from operator import getitem
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh, PartitionSpec

from launcher.errors import InputError
from launcher.mesh.axes import DATA, MODEL
from launcher.mesh.shapes import cache_windows
from launcher.model.batch import Batch
from launcher.model.flax.parameters import (
    BlockAssembler,
    as_tree,
    block_partition,
    padded,
    parameter_sharding,
    parameter_specs,
)
from launcher.model.kernels.xla.products import Arithmetic
from launcher.model.kernels.xla.uncached import UncachedKernels
from launcher.model.kv_cache import KVCache
from launcher.model.transformer import Transformer
from launcher.spec import ModelSpec
from launcher.util.parameter_names import parameter_path

if TYPE_CHECKING:
    from launcher.tokenizer.text_tokenizer import TextTokenizer

_INITIALIZERS = {"bias": nn.initializers.zeros, "scale": nn.initializers.ones}
_MATRIX_INITIALIZER = nn.initializers.normal(0.02)  # GPT-2's


class CausalLM(nn.Module):
    """A language model: `apply(variables, tokens)` gives the logits of every position. It has no dropout."""

    spec: ModelSpec
    mesh: Mesh
    arithmetic: Arithmetic
    context: int  # the most positions, with any virtual tokens
    tokenizer: "TextTokenizer | None" = None  # for the caller; the module takes only ids

    @nn.compact
    def __call__(self, tokens: Any) -> Array:
        """Float32 [batch, length, vocabulary] for ids [batch, length]. An id outside the vocabulary gives NaN."""
        ids = self._checked(tokens)
        specs = parameter_specs(self.spec)
        shapes = as_tree({name: each.shape for name, each in specs.items()})
        tree = {name: _Parameters(group, name=name)() for name, group in shapes.items()}
        parameters = {name: reduce(getitem, parameter_path(name), tree) for name in specs}
        logits: Array = _logits(self.spec, self.mesh, self.arithmetic, parameters, ids)
        return logits

    def _checked(self, tokens: Any) -> Array:
        ids = jnp.asarray(tokens)
        if ids.ndim != 2 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise InputError(
                f"tokens is {ids.dtype} {list(ids.shape)}, but it must be whole token ids, as [batch, length]."
            )
        room = self.context - self.spec.virtual_tokens
        if ids.shape[1] > room:
            raise InputError(f"tokens has a length of {ids.shape[1]:,}, but the context has room for {room}. Cut it.")
        return ids.astype(jnp.int32)


class _Parameters(nn.Module):
    """Declares a tree of parameters, and returns their values."""

    shapes: Mapping[str, Any]  # a shape, or a tree of them

    @nn.compact
    def __call__(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, shape in self.shapes.items():
            if isinstance(shape, Mapping):
                values[name] = _Parameters(shape, name=name)()
            else:
                values[name] = self.param(name, _INITIALIZERS.get(name, _MATRIX_INITIALIZER), shape, jnp.float32)
        return values


@partial(jax.jit, static_argnums=(0, 1, 2))
def _logits(spec: ModelSpec, mesh: Mesh, arithmetic: Arithmetic, parameters: dict[str, Array], tokens: Array) -> Array:
    blocks = {}
    partitions = {}
    for name, parameter in parameter_specs(spec).items():
        # The constraint also holds for the gradient, which so lies as the parameter does.
        values = jax.lax.with_sharding_constraint(parameters[name], parameter_sharding(parameter, mesh))
        blocks[name] = padded(values.astype(jnp.float32), parameter, spec, mesh.shape[MODEL])
        partitions[name] = block_partition(parameter)
    spare_sequences = -len(tokens) % mesh.shape[DATA]
    whole = jnp.pad(tokens, ((0, spare_sequences), (spec.virtual_tokens, 0)))
    by_replica = PartitionSpec(DATA)
    on_each_device = jax.shard_map(
        partial(_on_one_device, spec, arithmetic),
        mesh=mesh,
        in_specs=(partitions, by_replica),
        out_specs=by_replica,
        check_vma=False,
    )
    logits: Array = on_each_device(blocks, whole)
    return logits[: len(tokens)]


def _on_one_device(spec: ModelSpec, arithmetic: Arithmetic, blocks: dict[str, Array], tokens: Array) -> Array:
    weights = BlockAssembler(spec, blocks, arithmetic.operand_type).assemble()
    kernels = UncachedKernels(arithmetic)
    transformer = Transformer(spec, kernels)
    batch = _whole_sequences(tokens, len(cache_windows(spec)))
    no_pages: KVCache = [kernels.empty_cache(0, 0, 0)] * spec.layers

    x, context = transformer.embed(weights, batch)
    is_known = (batch.tokens >= 0) & (batch.tokens < spec.vocab_size)
    x = jnp.where(is_known[:, None], x, jnp.nan)  # as Flax's own `Embed`, since traced code cannot raise
    _, x = transformer.run_layers(spec.windows, weights.layers, no_pages, x, context)
    logits = transformer.logits(weights.final_norm, weights.output_head, x, batch.num_tokens)
    return logits.reshape(*tokens.shape, -1)[:, spec.virtual_tokens :, : spec.vocab_size]


def _whole_sequences(tokens: Array, kinds: int) -> Batch:
    """The batch of [sequences, length] tokens, all of whose logits are needed."""
    sequences, length = tokens.shape
    return Batch(
        tokens=tokens.ravel(),
        positions=jnp.tile(jnp.arange(length), sequences),
        query_start_loc=length * jnp.arange(sequences + 1),
        num_seqs=jnp.array([sequences]),
        logits_indices=jnp.arange(tokens.size),
        num_logits=jnp.array([tokens.size]),
        block_tables=jnp.zeros((sequences, kinds, 0), jnp.int32),
    )

"""Speculation's draft model: an int8 copy of the model, which runs the same program and shares its cache."""

from dataclasses import replace

import jax

from launcher.engine.executor import Executor
from launcher.loader.placement import Placement
from launcher.loader.quantization import quantize_embedding, quantize_linear
from launcher.model.weights import Linear, Weights
from launcher.storage import INT8


def make_draft_model(executor: Executor) -> Weights:
    weights, kernels = executor.weights, executor.kernels
    placement = Placement(executor.mesh)

    def quantized(part: object) -> object:
        if not isinstance(part, Linear):
            return part
        return placement.place(lambda shard: quantize_linear(placement.blocks(part, shard), INT8, kernels))

    head = weights.output_head.linear
    return replace(
        weights,
        layers=jax.tree.map(quantized, weights.layers, is_leaf=lambda part: isinstance(part, Linear)),
        head=placement.place(lambda shard: quantize_embedding(placement.blocks(head, shard), kernels)),
    )

"""Speculation's draft model: a copy of the model in fewer bits, which runs the same program and shares its cache."""

from dataclasses import replace

import jax

from launcher.engine.executor import Executor
from launcher.loader.placement import Placement
from launcher.loader.quantization import quantize_embedding, quantize_linear
from launcher.model.weights import Linear, Weights, is_linear
from launcher.storage import INT4, INT8


def make_draft_model(executor: Executor) -> Weights:
    """Floats become int8. Layers of int8 become int4, and keep their calibration and their head."""
    weights = executor.weights
    kernels = executor.kernels
    placement = Placement(executor.mesh)

    def quantized(part: object) -> object:
        if not isinstance(part, Linear):
            return part
        storage = INT4 if part.storage.group else INT8
        return placement.place(lambda shard: quantize_linear(placement.blocks(part, shard), storage, kernels))

    layers = jax.tree.map(quantized, weights.layers, is_leaf=is_linear)
    head = weights.output_head.linear
    if head.storage.group:
        return replace(weights, layers=layers)
    own_head = placement.place(lambda shard: quantize_embedding(placement.blocks(head, shard), kernels))
    return replace(weights, layers=layers, head=own_head)

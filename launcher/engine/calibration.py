"""Has a roughly rounded model write some text, and gathers the statistics of each matrix's inputs over it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from jax import Array

from launcher.engine.model import Model
from launcher.engine.packing import Input
from launcher.engine.prefill_runner import PrefillRunner, PrefillStep, from_every_replica, prefill_shape
from launcher.engine.programs import CACHE, ROWS, WEIGHTS, Program
from launcher.loader.matrices import Statistics
from launcher.loader.placement import Placement
from launcher.loader.statistics import InputStatistics
from launcher.mesh.calibration import CalibrationSize
from launcher.mesh.shapes import Work
from launcher.model.kernels import Kernels
from launcher.model.kv_cache import KVCache
from launcher.model.transformer import StepContext, Transformer
from launcher.model.weights import Layer, Linear, linears_in
from launcher.sampling_params import SamplingParams
from launcher.util.progress import Report

_SEED = 0
_TEXTS_A_STEP = 4  # on any number of replicas, so that the sums come in one order


def write_texts(model: Model, size: CalibrationSize, report: Report) -> list[list[int]]:
    """Samples of the model's own distribution, each from a random first token."""
    first_tokens = np.random.default_rng(_SEED).integers(model.vocabulary.real_size, size=size.texts).tolist()
    new_tokens = size.text_tokens - 1
    params = SamplingParams(
        max_new_tokens=new_tokens, temperature=1, top_p=1, seed=_SEED, ignore_eos=True, no_speculation=True
    )
    processor = model.input_processor(params)
    sequences = [model.new_sequence([token], sample, processor) for sample, token in enumerate(first_tokens)]
    for _ in model.run(sequences, Work(size.texts, processor.longest(1))):
        report(sum(sequence.new_tokens for sequence in sequences) / (size.texts * size.text_tokens))
    return [list(sequence.tokens) for sequence in sequences]


def input_statistics(
    model: Model, names: Mapping[int, str], texts: list[list[int]], size: CalibrationSize, report: Report
) -> Statistics:
    """The statistics for each of this process's shards. `names` has each matrix's, by the `id` of its `Linear`."""
    executor = model.executor
    placement = Placement(executor.mesh)
    runner = _RecordingRunner(executor, prefill_shape(model.plan, Work(_TEXTS_A_STEP, len(texts[0]))))
    inputs = [Input(index, tokens, len(tokens)) for index, tokens in enumerate(texts)]
    statistics: dict[tuple[str, int], InputStatistics] = {}

    def gather(step: PrefillStep) -> None:
        ordinary, first = _kinds_of_rows(step, executor.spec.virtual_tokens)
        for linear, recorded in runner.linear_inputs(step):
            for shard in placement.own:
                rows: Any = placement.blocks(recorded, shard)
                key = names[id(linear)], shard
                if key not in statistics:
                    statistics[key] = InputStatistics(linear.inputs, size.block)
                statistics[key].add(rows[ordinary], outliers=rows[first])

    for start in range(0, len(inputs), _TEXTS_A_STEP):
        for step in runner.steps(inputs[start : start + _TEXTS_A_STEP]):
            gather(step)
        report((start + _TEXTS_A_STEP) / len(inputs))
    return statistics


def _kinds_of_rows(step: PrefillStep, virtual_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices of a step's ordinary rows, and of those that start a text, in the order of the texts.

    A first position's inputs are hundreds of times the others', and would swamp their mean. Yet every later token
    attends to it, so the rounding must keep it right too.
    """
    rows = np.concatenate([replica * step.rows + np.arange(own.start, own.stop) for _, replica, own in step.places()])
    is_first = np.asarray(step.batch.positions)[rows] < max(1, virtual_tokens)
    return rows[~is_first], rows[is_first]


class _Recorder:
    """Kernels that note each product's input while a layer is traced."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self.inputs: dict[int, Array] = {}  # by the `id` of the matrix

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def linear(self, x: Array, layer: Linear, *arguments: Any, **options: Any) -> Array:
        self.inputs[id(layer)] = x
        return self._kernels.linear(x, layer, *arguments, **options)


class _RecordingRunner(PrefillRunner):
    def linear_inputs(self, step: PrefillStep) -> Iterator[tuple[Linear, Array]]:
        """Each matrix with its inputs, of which each shard's block has the rows of every replica."""
        weights = self.executor.weights
        layer_program = Program("record", self._record, (WEIGHTS, CACHE, ROWS, ROWS), (CACHE, (ROWS, WEIGHTS)), (1,))
        x, context = self._embedded(step)
        for index, layer in enumerate(weights.layers):
            x, inputs = self._run_layer(layer_program, index, x, context, step)
            yield from zip(linears_in(layer), inputs, strict=True)
        hidden = self._normalize(x, step.batch)
        gather = Program("record_head", from_every_replica, (ROWS,), WEIGHTS)
        yield weights.output_head.linear, self.executor.programs.run(gather, (), hidden.shape, hidden)

    def _record(
        self, windows: tuple[int | None], layers: list[Layer], cache: KVCache, x: Array, context: StepContext
    ) -> tuple[KVCache, tuple[Array, list[Array]]]:
        recorder: Any = _Recorder(self.executor.kernels)
        (layer,) = layers
        x, layer_cache = Transformer(self.executor.spec, recorder).block(x, layer, cache[0], context, windows[0], False)
        inputs = [from_every_replica(recorder.inputs[id(linear)]) for linear in linears_in(layer)]
        return [layer_cache], (x, inputs)

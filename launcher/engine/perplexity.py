"""Scores known tokens, and compares two precisions of a model on them. The logits never leave the devices."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from launcher.engine.forward import require_finite
from launcher.engine.packing import Input
from launcher.engine.prefill_runner import PrefillRunner, PrefillStep, prefill_shape
from launcher.engine.programs import ROWS, Program
from launcher.engine.token_sums import TokenSums
from launcher.mesh.shapes import Work
from launcher.runtime.lifetime import RUNTIME

if TYPE_CHECKING:
    from launcher.engine.model import Model


class Scorer:
    """Runs one model, or two on the same mesh, of which the first is the more exact."""

    def __init__(self, models: list["Model"], work: Work) -> None:
        first = models[0]
        shape = prefill_shape(first.plan, work)
        self._group = first.group
        self._executor = first.executor
        with RUNTIME.in_use():
            self._runners = [PrefillRunner(model.executor, shape) for model in models]
        self._score = Program("score", self._score_rows, (ROWS, ROWS, ROWS), ROWS)

    def run(self, windows: Iterable[tuple[int, list[int], int]]) -> Iterator[tuple[int, np.ndarray]]:
        """Takes windows as a number, tokens, and how many of the last are scored.

        For each part of a window, it gives the window's number and `TokenSums` as a float64 array.
        """
        virtual = self._runners[0].virtual_tokens
        inputs = (Input(index, virtual + tokens[:-1], count, tokens[-count:]) for index, tokens, count in windows)
        for step in self._runners[0].steps(inputs):
            with RUNTIME.in_use(), self._group.watched():
                scores = self._run_step(step)
            for chunk, replica, rows in step.places():
                own = scores[replica, rows]
                require_finite(own)
                yield chunk.input.index, own.sum(0, np.float64)

    def _run_step(self, step: PrefillStep) -> np.ndarray:
        """Each scored token's `TokenSums`, as [replicas, rows, fields]."""
        runners = self._runners
        hidden = [runner.last_hidden_states(step) for runner in runners]
        targets = np.zeros((step.replicas, 2 * step.rows), np.int32)  # the last block may reach past the rows
        for chunk, replica, rows in step.places():
            assert chunk.input.targets is not None
            targets[replica, rows] = chunk.input.targets[chunk.outputs]
        queued = []
        for block, counts in step.logit_blocks():
            logits = [runner.logits(own, block, counts) for runner, own in zip(runners, hidden, strict=True)]
            sizes = len(logits), len(logits[0])
            queued.append(
                self._executor.programs.run(self._score, (), sizes, logits, targets[:, block].ravel(), counts)
            )
        if not queued:
            return np.zeros((step.replicas, 0, len(TokenSums._fields)), np.float32)
        return np.concatenate([runners[0].on_host(scores) for scores in queued], axis=1)

    # The rest is traced, and runs on each device.

    def _score_rows(self, logits: list[Array], targets: Array, count: Array) -> Array:
        scores: Array = self._executor.kernels.map_rows(self._score_row, count, targets, *logits)
        return scores

    def _score_row(self, target: Array, *logits: Array) -> Array:
        real = [each[: self._executor.spec.vocab_size] for each in logits]
        exact = jax.nn.log_softmax(real[0])
        if len(real) == 1:
            return jnp.array(TokenSums(1, exact[target], 0, 0, 0), jnp.float32)
        rounded = jax.nn.log_softmax(real[1])
        kl = (jnp.exp(exact) * (exact - rounded)).sum()
        agrees = real[0].argmax() == real[1].argmax()
        return jnp.array(TokenSums(1, exact[target], rounded[target], kl, agrees), jnp.float32)

"""A model's logits, hidden states and embeddings for whole inputs, as NumPy arrays."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jax import Array

from launcher.engine.packing import Input
from launcher.engine.prefill_runner import PrefillRunner, PrefillStep
from launcher.errors import LaunchError


@dataclass(frozen=True)
class ForwardOutput:
    """What the model computes for one input, in float32. A soft prompt's virtual tokens have no rows."""

    tokens: list[int]
    logits: np.ndarray  # [tokens, vocabulary]
    # [layers + 1, tokens, width]: each layer's input, and then the last one's output after the final norm
    hidden_states: np.ndarray | None


def forward_outputs(runner: PrefillRunner, prompts: list[list[int]], with_hidden_states: bool) -> list[ForwardOutput]:
    spec = runner.executor.spec
    inputs = [Input(index, tokens, len(tokens)) for index, tokens in enumerate(_after_virtual_tokens(runner, prompts))]
    logits = [np.empty((each.num_outputs, spec.vocab_size), np.float32) for each in inputs]
    num_states = spec.layers + 1 if with_hidden_states else 0
    states = [np.empty((num_states, each.num_outputs, spec.width), np.float32) for each in inputs]
    for step in runner.steps(inputs):
        last = _copy_hidden_states(runner, step, states) if with_hidden_states else runner.last_hidden_states(step)
        _copy_logits(runner, step, last, logits)
    real = slice(spec.virtual_tokens, None)
    return [
        ForwardOutput(tokens, logits[index][real], states[index][:, real] if with_hidden_states else None)
        for index, tokens in enumerate(prompts)
    ]


def mean_hidden_states(runner: PrefillRunner, prompts: list[list[int]]) -> np.ndarray:
    """The mean of each prompt's last hidden states, as float32 [prompts, width]."""
    means = np.zeros((len(prompts), runner.executor.spec.width), np.float32)
    whole = _after_virtual_tokens(runner, prompts)
    inputs = (Input(index, tokens, len(prompts[index])) for index, tokens in enumerate(whole))
    for step in runner.steps(inputs):
        hidden = runner.on_host(runner.last_hidden_states(step))
        for chunk, replica, rows in step.places():
            own = hidden[replica, rows]
            require_finite(own)
            means[chunk.input.index] += own.sum(0, np.float64) / chunk.input.num_outputs
    return means


def require_finite(outputs: np.ndarray) -> None:
    if not np.isfinite(outputs).all():
        raise LaunchError(
            "the model's outputs are not finite. The checkpoint probably holds NaN or infinity, as a training run "
            "that diverged leaves: try an earlier step."
        )


def _after_virtual_tokens(runner: PrefillRunner, prompts: list[list[int]]) -> Iterator[list[int]]:
    return (runner.virtual_tokens + tokens for tokens in prompts)


def _copy_hidden_states(runner: PrefillRunner, step: PrefillStep, states: list[np.ndarray]) -> Array:
    """Runs a step, and copies its hidden states into each input's array. It returns the last of them."""
    for depth, hidden in enumerate(runner.hidden_states(step)):
        values = runner.on_host(hidden)
        for chunk, replica, rows in step.places():
            states[chunk.input.index][depth, chunk.outputs] = values[replica, rows]
    return hidden


def _copy_logits(runner: PrefillRunner, step: PrefillStep, hidden: Array, logits: list[np.ndarray]) -> None:
    """Copies a step's logits into each input's array."""
    vocab_size = runner.executor.spec.vocab_size
    for block, counts in step.logit_blocks():
        values = runner.on_host(runner.logits(hidden, block, counts))[..., :vocab_size]
        for chunk, replica, rows in step.places():
            start = max(rows.start, block.start)
            stop = min(rows.stop, block.stop)
            if start < stop:
                own = logits[chunk.input.index][chunk.outputs]
                own[start - rows.start : stop - rows.start] = values[replica, start - block.start : stop - block.start]

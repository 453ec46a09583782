"""The forward pass in float64 NumPy, with no cache, mesh or kernels: what the devices' numbers are checked against."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from launcher.spec import Activation, ModelSpec

_ACTIVATIONS: dict[Activation, Callable[[np.ndarray], np.ndarray]] = {
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


class Float64Model:
    """A model of any spec, from its canonical tensors. Activations are [positions, features]."""

    def __init__(self, spec: ModelSpec, tensors: Mapping[str, np.ndarray]) -> None:
        self._spec = spec
        self._tensors = {name: values.astype(np.float64) for name, values in tensors.items()}

    def hidden_states(self, tokens: Sequence[int]) -> np.ndarray:
        """Each layer's input, then the last one's output after the final norm. Virtual tokens have no rows."""
        spec = self._spec
        x = self._tensors["embedding.weight"].T[list(tokens)] + self._tensors.get("embedding.bias", 0)
        if spec.virtual_tokens:
            x = np.concatenate([self._tensors["soft_prompt.weight"].T, x])
        if spec.positions == "learned":
            x = x + self._tensors["positions.weight"].T[: len(x)]
        states = []
        for index, window in enumerate(spec.windows):
            states.append(x)
            x = self._block(x, f"layers.{index}", window)
        states.append(self._normalize(x, "final_norm"))
        return np.stack(states)[:, spec.virtual_tokens :]

    def logprobs(self, tokens: Sequence[int]) -> np.ndarray:
        """The log-probabilities [tokens, vocabulary] of the token that follows each one."""
        head = self._tensors.get("head.weight", self._tensors["embedding.weight"])
        return _log_softmax(self.hidden_states(tokens)[-1] @ head + self._tensors.get("head.bias", 0))

    def _block(self, x: np.ndarray, layer: str, window: int | None) -> np.ndarray:
        spec = self._spec
        if spec.macaron:
            x = self._add_mlp(x, x, f"{layer}.macaron")
        if window == 0:
            x = 2 * x  # gpt-neo's layers without attention add their input to itself
            return self._add_mlp(x, x, f"{layer}.mlp")
        normed = self._normalize(x, f"{layer}.attention_norm")
        attended = x + self._scale(f"{layer}.attention") * self._attention(normed, layer, window)
        if not spec.parallel_block:
            return self._add_mlp(attended, attended, f"{layer}.mlp")
        return self._add_mlp(attended, normed if spec.shared_norm else x, f"{layer}.mlp")

    def _attention(self, x: np.ndarray, layer: str, window: int | None) -> np.ndarray:
        spec = self._spec

        def by_head(name: str) -> np.ndarray:
            """A projection, as [heads, positions, head_dim]."""
            return self._linear(x, f"{layer}.{name}").reshape(len(x), spec.heads, spec.head_dim).swapaxes(0, 1)

        queries = self._rotate(by_head("query"))
        keys = self._rotate(by_head("key"))
        scores = spec.attention_scale * queries @ keys.swapaxes(1, 2)
        positions = np.arange(len(x))
        ages = positions[:, None] - positions
        is_visible = (ages >= 0) & (ages < (window or len(x)))
        weights = np.exp(_log_softmax(np.where(is_visible, scores, -np.inf)))
        attended = (weights @ by_head("value")).swapaxes(0, 1).reshape(x.shape)
        return self._linear(attended, f"{layer}.attention_out")

    def _rotate(self, x: np.ndarray) -> np.ndarray:
        spec = self._spec
        if spec.positions != "rotary":
            return x
        half = spec.rotary_dims // 2
        pairs = np.arange(half)
        if spec.rotary_pairing == "adjacent":
            first = 2 * pairs
            second = first + 1
        else:
            first = pairs
            second = first + half
        angles = np.outer(np.arange(x.shape[1]), float(spec.rotary_base) ** (-pairs / half))
        rotated = x.copy()
        rotated[..., first] = x[..., first] * np.cos(angles) - x[..., second] * np.sin(angles)
        rotated[..., second] = x[..., second] * np.cos(angles) + x[..., first] * np.sin(angles)
        return rotated

    def _add_mlp(self, residual: np.ndarray, x: np.ndarray, name: str) -> np.ndarray:
        normed = self._normalize(x, f"{name}_norm")
        hidden = _ACTIVATIONS[self._spec.activation](self._linear(normed, f"{name}_in"))
        share = 0.5 if self._spec.macaron else 1
        return np.asarray(residual + share * self._scale(name) * self._linear(hidden, f"{name}_out"))

    def _scale(self, branch: str) -> float:
        """The learnt number that rezero multiplies a branch by, or 1."""
        return float(self._tensors.get(f"{branch}_scale.weight", 1))

    def _linear(self, x: np.ndarray, name: str) -> np.ndarray:
        return np.asarray(x @ self._tensors[f"{name}.weight"] + self._tensors.get(f"{name}.bias", 0))

    def _normalize(self, x: np.ndarray, name: str) -> np.ndarray:
        """The named layer norm of x, or x itself where the model has none."""
        if f"{name}.weight" not in self._tensors:
            return x
        centred = x - x.mean(-1, keepdims=True)
        deviation = np.sqrt(x.var(-1, keepdims=True) + self._spec.norm_epsilon)
        return np.asarray(centred / deviation * self._tensors[f"{name}.weight"] + self._tensors[f"{name}.bias"])


def _log_softmax(x: np.ndarray) -> np.ndarray:
    return np.asarray(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))

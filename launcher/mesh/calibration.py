"""How much calibration a model gets. It depends on the model and its shards alone, so that the rounding does too."""

from dataclasses import dataclass

from launcher.mesh.axes import shard_size
from launcher.mesh.shapes import ladder
from launcher.spec import ModelSpec
from launcher.storage import INT8

TILE_COLUMNS = 4096  # of a block that one thread rounds, so that a group's errors stay in a core's cache
_TEXT_TOKENS = 64
_FEWEST_TEXTS = 16
_MOST_TEXTS = 64
_WEIGHTS_TIMES_TOKENS = 2e12  # bounds the time. Larger models need less, since rounding costs them less.
_TOKENS_AN_INPUT = 8  # in a block; with fewer, its covariance is mostly noise
_MOST_COVARIANCE_BYTES = 256 << 20


@dataclass(frozen=True)
class CalibrationSize:
    texts: int
    text_tokens: int
    block: int  # consecutive inputs whose covariance is kept; a whole number of groups
    covariance_bytes: int

    @classmethod
    def of(cls, spec: ModelSpec, shards: int) -> "CalibrationSize":
        layer_inputs = 2 * spec.width + shard_size(spec, "heads", shards) + shard_size(spec, "mlp", shards)
        inputs = shards * (spec.layers * layer_inputs + spec.width)
        weights = spec.layers * spec.width * (4 * spec.width + 2 * spec.mlp_width)
        text_tokens = min(_TEXT_TOKENS, spec.context - spec.virtual_tokens)
        useful = _TOKENS_AN_INPUT * spec.width // text_tokens
        affordable = int(_WEIGHTS_TIMES_TOKENS / weights / text_tokens)
        texts = ladder(min(useful, affordable // 2), _FEWEST_TEXTS, 2, _MOST_TEXTS)
        largest_block = min(texts * text_tokens // _TOKENS_AN_INPUT, _MOST_COVARIANCE_BYTES // (4 * inputs))
        block = max(1, largest_block // INT8.group) * INT8.group
        return cls(texts, text_tokens, block, 4 * inputs * block)

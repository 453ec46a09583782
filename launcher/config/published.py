"""Which published models a config may describe."""

from launcher.config.dialects import bundled_configs, read_config
from launcher.spec import ModelSpec

_MOST_PADDING = 256  # of a vocabulary


def bundled_like(spec: ModelSpec) -> list[str]:
    """The bundled names of a model's sizes. Heads do not count: gpt-neo's own configs have others than its releases."""
    names = []
    for name, path in bundled_configs().items():
        published = read_config(path).spec
        has_its_tokens = abs(published.vocab_size - spec.vocab_size) <= _MOST_PADDING
        if has_its_tokens and _sizes(published) == _sizes(spec):
            names.append(name)
    return names


def _sizes(spec: ModelSpec) -> tuple[object, ...]:
    return spec.family, spec.layers, spec.width, spec.mlp_width

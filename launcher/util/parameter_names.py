"""Where each canonical tensor lies in the tree of the Flax module's parameters."""

# `wte.embedding` is also how the readers find a model's own tree inside a train state.
_TABLES = {"embedding": "wte", "positions": "wpe", "soft_prompt": "soft_prompt"}


def parameter_path(canonical_name: str) -> tuple[str, ...]:
    """A tensor's keys in the tree: `layers.0.query.weight` is ("layers_0", "query", "kernel")."""
    *scopes, module, leaf = canonical_name.replace("layers.", "layers_").split(".")
    if leaf == "weight":
        leaf = _weight_name(module)
    return *scopes, _TABLES.get(module, module), leaf


def is_table(canonical_name: str) -> bool:
    """Whether the parameter has a row for each entry, as in Flax's `Embed`, where the tensor has a column."""
    return parameter_path(canonical_name)[-1] == "embedding"


def _weight_name(module: str) -> str:
    if module in _TABLES:
        return "embedding"
    return "scale" if module.endswith(("_norm", "_scale")) else "kernel"

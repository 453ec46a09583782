"""Checks a config against the checkpoint's tensor headers."""

from dataclasses import replace

from launcher.checkpoints.layouts.naming import canonical_tensors
from launcher.checkpoints.source import Source
from launcher.checkpoints.tensor import Tensor
from launcher.errors import InputError, brief
from launcher.spec import ModelSpec

_WEIGHT_TYPES = ("float32", "bfloat16", "float16")


def match_tensors(source: Source, spec: ModelSpec) -> tuple[ModelSpec, dict[str, Tensor]]:
    """Exactly the model's tensors, and its description with what only they can tell."""
    found = canonical_tensors(source.checkpoint.tensors, spec)
    spec = replace(spec, embedding_bias="embedding.bias" in found)
    if "head.weight" in found:
        # A stored head is what the model was trained with. Loading drops it if it repeats the embedding.
        if spec.tied_head:
            found.setdefault("embedding.weight", found["head.weight"])
        spec = replace(spec, tied_head=False)
    # Fine-tunes add tokens and keep the old config.
    if "embedding.weight" in found and found["embedding.weight"][1].shape:
        spec = replace(spec, vocab_size=found["embedding.weight"][1].shape[-1] or spec.vocab_size)

    def mismatch(problem: str) -> InputError:
        return InputError(
            f"{source.checkpoint} does not match {source.config.path}: {problem}. Use the config that these "
            "weights were made with."
        )

    # A wrong width makes every shape wrong, so it is named before any tensor is blamed.
    if (table := found.get("embedding.weight")) and table[1].shape[:1] not in ((), (spec.width,)):
        raise mismatch(
            f"{source.config.fields.name_of('width')} is {spec.width}, but the weights are {table[1].shape[0]} wide: "
            f"{table[0]} is {list(table[1].shape)}, where the config needs {[spec.width, spec.vocab_size]}"
        )
    expected = spec.tensors()
    for name, (stored_name, tensor) in found.items():
        if name not in expected:
            raise mismatch(f"a {spec.family} of {spec.layers} layers has no place for {brief(stored_name)}")
        if tensor.shape != expected[name].shape:
            raise mismatch(
                f"{stored_name} gives {name} the shape {list(tensor.shape)}, where the config needs "
                f"{list(expected[name].shape)} ({' by '.join(expected[name].axes)})"
            )
        if tensor.dtype.name not in _WEIGHT_TYPES or not tensor.dtype.isnative:
            raise InputError(
                f"{stored_name} in {tensor.file} is not {', '.join(_WEIGHT_TYPES[:-1])} or {_WEIGHT_TYPES[-1]}. "
                "Save the model unquantised, in one of those types."
            )
    if missing := [name for name in expected if name not in found]:
        raise mismatch(f"it lacks {len(missing)} of the model's {len(expected)} tensors, starting with {missing[0]}")
    return spec, {name: tensor for name, (_, tensor) in found.items()}

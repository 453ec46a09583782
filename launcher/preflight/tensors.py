"""Checks a config against the checkpoint's tensor headers."""

from dataclasses import replace

from launcher.checkpoints.adapters.names import base_part
from launcher.checkpoints.layouts.base import Renamed
from launcher.checkpoints.layouts.table import TRANSFORMERS_NAMES, canonical_tensors
from launcher.checkpoints.quantized.table import dequantized
from launcher.checkpoints.source import Source
from launcher.checkpoints.tensor import FLOAT_TYPES, Tensor
from launcher.errors import InputError, brief
from launcher.spec import ModelSpec


def match_tensors(source: Source, spec: ModelSpec) -> tuple[ModelSpec, dict[str, Tensor]]:
    """The model's description, with what only the tensors can tell, and exactly its tensors."""
    stored = dequantized(base_part(source.checkpoint.tensors), TRANSFORMERS_NAMES[spec.family])
    found = canonical_tensors(stored, spec)
    spec = replace(spec, embedding_bias="embedding.bias" in found)
    if "head.weight" in found:
        # A stored head is what the model was trained with. Loading drops it if it repeats the embedding.
        if spec.tied_head:
            found.setdefault("embedding.weight", found["head.weight"])
        spec = replace(spec, tied_head=False)
    embedding = found.get("embedding.weight")
    if embedding and embedding.tensor.shape:
        # Fine-tunes add tokens and keep the old config.
        spec = replace(spec, vocab_size=embedding.tensor.shape[-1] or spec.vocab_size)
        _require_width(source, spec, embedding)
    _require_exact_tensors(source, spec, found)
    return spec, {name: renamed.tensor for name, renamed in found.items()}


def _require_width(source: Source, spec: ModelSpec, embedding: Renamed) -> None:
    """A wrong width makes every shape wrong, so it is named before any tensor is blamed."""
    shape = list(embedding.tensor.shape)
    if shape[0] != spec.width:
        raise _mismatch(
            source,
            f"{source.config.fields.name_of('width')} is {spec.width}, but the weights are {shape[0]} wide: "
            f"{embedding.stored_name} is {shape}, where the config needs {[spec.width, spec.vocab_size]}",
        )


def _require_exact_tensors(source: Source, spec: ModelSpec, found: dict[str, Renamed]) -> None:
    """This also refuses a config of another family, since the families differ in their biases and norms."""
    expected = spec.tensors()
    for name, (_, stored_name, tensor) in found.items():
        if name not in expected:
            raise _mismatch(source, f"a {spec.family} of {spec.layers} layers has no place for {brief(stored_name)}")
        if tensor.shape != expected[name].shape:
            raise _mismatch(
                source,
                f"{stored_name} gives {name} the shape {list(tensor.shape)}, where the config needs "
                f"{list(expected[name].shape)} ({' by '.join(expected[name].axes)})",
            )
        if tensor.dtype.name not in FLOAT_TYPES or not tensor.dtype.isnative:
            raise InputError(
                f"{stored_name} in {tensor.file} is not {', '.join(FLOAT_TYPES[:-1])} or {FLOAT_TYPES[-1]}, and has "
                "no scales that launch knows. Save the model unquantised, in one of those types."
            )
    if missing := [name for name in expected if name not in found]:
        count = f"{len(missing)} of the model's {len(expected)} tensors"
        raise _mismatch(source, f"it lacks {count}, starting with {missing[0]}")


def _mismatch(source: Source, problem: str) -> InputError:
    return InputError(
        f"{source.checkpoint} does not match {source.config.path}: {problem}. Use the config that these "
        "weights were made with."
    )

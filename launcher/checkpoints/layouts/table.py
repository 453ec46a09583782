"""The layouts that launch reads. The first that recognises a checkpoint's names is used."""

from launcher.checkpoints.layouts import (
    codegen,
    flax_module,
    gguf,
    gpt2,
    gpt_j,
    gpt_neo,
    gpt_neox,
    gpt_neox_ranks,
    mesh_tensorflow,
    mesh_transformer_jax,
    nanogpt,
)
from launcher.checkpoints.layouts.base import Renamed, Stored
from launcher.checkpoints.layouts.prefixes import without_prefix
from launcher.errors import InputError, brief
from launcher.spec import ModelSpec

LAYOUTS = (
    flax_module.LAYOUT,
    mesh_transformer_jax.LAYOUT,
    mesh_tensorflow.LAYOUT,
    gpt_neox_ranks.LAYOUT,
    gguf.LAYOUT,
    nanogpt.LAYOUT,
    gpt2.LAYOUT,
    gpt_neo.LAYOUT,
    gpt_j.LAYOUT,
    gpt_neox.LAYOUT,
    codegen.LAYOUT,
)
TRANSFORMERS_NAMES = {  # by family
    "gpt2": gpt2.NAMES,
    "gpt-neo": gpt_neo.NAMES,
    "gpt-j": gpt_j.NAMES,
    "gpt-neox": gpt_neox.NAMES,
    "codegen": codegen.NAMES,
}


def canonical_tensors(stored: Stored, spec: ModelSpec) -> dict[str, Renamed]:
    """A checkpoint's tensors by canonical name."""
    stored = without_prefix(stored)
    # Names that no layout knows are read as GPT-2's, so that the refusal can name a stray or missing tensor.
    layout = next((each for each in LAYOUTS if each.recognises(stored)), gpt2.LAYOUT)
    tensors: dict[str, Renamed] = {}
    for renamed in layout.to_canonical(stored, spec):
        if first := tensors.get(renamed.name):
            raise InputError(
                f"{renamed.tensor.file} has one tensor twice: {first.stored_name} and {brief(renamed.stored_name)}."
            )
        tensors[renamed.name] = renamed
    return tensors

"""The parameters of the module that `launcher.load_flax` gives, as Orbax or Flax saved them."""

from collections.abc import Iterator
from dataclasses import replace

from launcher.checkpoints.layouts.base import Layout, Renamed, Stored
from launcher.spec import ModelSpec
from launcher.util.parameter_names import is_table, parameter_path


def recognises(stored: Stored) -> bool:
    return "layers_0.mlp_out.kernel" in stored


def to_canonical(stored: Stored, spec: ModelSpec) -> Iterator[Renamed]:
    # Only the tensors can tell whether there is a head of its own, or a bias in the embedding.
    possible = replace(spec, tied_head=False, embedding_bias=True).tensors()
    canonical_names = {".".join(parameter_path(name)): name for name in possible}
    for stored_name, tensor in stored.items():
        name = canonical_names.get(stored_name)
        if name is None:
            yield Renamed(stored_name, stored_name, tensor)
        else:
            yield Renamed(name, stored_name, tensor.transposed() if is_table(name) else tensor)


LAYOUT = Layout(recognises, to_canonical)

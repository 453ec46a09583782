"""The variables of gpt-neo's Mesh TensorFlow model, to the canonical tensors."""

import re
from collections.abc import Iterator

import numpy as np

from launcher.checkpoints.layouts.base import Layout, Renamed, Stored
from launcher.checkpoints.tensor import Tensor, sliceable
from launcher.spec import ModelSpec

_SLOT = re.compile(r"global_step|.*(/adam_[mv]|_slot_(m|v[rc]?))")
_MLP = {"c_fc/kernel": "in.weight", "c_fc/bias": "in.bias", "c_proj/kernel": "out.weight", "c_proj/bias": "out.bias"}
_NAMES = {
    "wte": "embedding.weight",
    "wpe": "positions.weight",
    "ln_f/g": "final_norm.weight",
    "ln_f/b": "final_norm.bias",
    "wte_final_linear/conv1d_main/linear_out/kernel": "head.weight",
    "wte_final_linear/conv1d_main/linear_out/bias": "head.bias",
    "norm_1/g": "attention_norm.weight",
    "norm_1/b": "attention_norm.bias",
    "norm_2/g": "mlp_norm.weight",
    "norm_2/b": "mlp_norm.bias",
    "norm_rezero_1/g": "attention_scale.weight",
    "norm_rezero_2/g": "mlp_scale.weight",
    "attn/q": "query.weight",
    "attn/k": "key.weight",
    "attn/v": "value.weight",
    "attn/o": "attention_out.weight",
    "attn/compute_output_bias/o_b": "attention_out.bias",
    **{f"mlp/conv1d_main/{old}": f"mlp_{new}" for old, new in _MLP.items()},
    **{f"mlp_macaron/conv1d_main/{old}": f"macaron_{new}" for old, new in _MLP.items()},
}
_AXIAL = ("gpt2/axial_wpe_1", "gpt2/axial_wpe_2")


def recognises(stored: Stored) -> bool:
    return "gpt2/wte" in stored


def to_canonical(stored: Stored, spec: ModelSpec) -> Iterator[Renamed]:
    """The canonical tensors. Axial positions and scalenorm become the usual table and norm."""
    is_axial = all(name in stored and stored[name].shape[1:] == (spec.width,) for name in _AXIAL)
    if is_axial:
        coarse, fine = _AXIAL
        table = _axial_table(stored[coarse], stored[fine])
        yield Renamed("positions.weight", coarse, table.transposed())
    for stored_name, tensor in stored.items():
        if _SLOT.fullmatch(stored_name) or (is_axial and stored_name in _AXIAL):
            continue
        match = re.fullmatch(r"gpt2/(?:h(\d+)/)?(.+)", stored_name)
        if not match or match[2] not in _NAMES:
            yield Renamed(stored_name, stored_name, tensor)
            continue
        role = _NAMES[match[2]]
        name = role if match[1] is None else f"layers.{match[1]}.{role}"
        if role in ("embedding.weight", "positions.weight"):
            yield Renamed(name, stored_name, tensor.transposed())
        elif role.endswith("_norm.weight") and not tensor.shape:
            yield Renamed(name, stored_name, _repeated(tensor, spec.width, 1))
            yield Renamed(name.replace(".weight", ".bias"), stored_name, _repeated(tensor, spec.width, 0))
        else:
            yield Renamed(name, stored_name, tensor)


def _axial_table(coarse: Tensor, fine: Tensor) -> Tensor:
    shape = (coarse.shape[0] * fine.shape[0], coarse.shape[1])

    def read(box: tuple[slice, ...]) -> np.ndarray:
        table = (coarse.read().astype(np.float32)[:, None] + fine.read().astype(np.float32)) / 2
        return table.reshape(shape)[box]

    return sliceable(coarse.file, shape, np.float32, read)


def _repeated(scalar: Tensor, width: int, factor: int) -> Tensor:
    """A vector whose every entry is `factor` times a stored scalar."""

    def read(box: tuple[slice, ...]) -> np.ndarray:
        return np.full(width, scalar.read() * factor, scalar.dtype)[box]

    return sliceable(scalar.file, (width,), scalar.dtype, read)


LAYOUT = Layout(recognises, to_canonical)

"""What the layouts with transformers' style of names share: BASE.BLOCKS.N.MODULE.LEAF, read and written."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from launcher.checkpoints.layouts.base import Renamed, Stored
from launcher.checkpoints.tensor import Tensor, joined
from launcher.spec import ModelSpec

QKV = "qkv"  # the role of a module that holds query, key and value in one matrix
_QKV_PARTS = ("query", "key", "value")
_TOP = {"wte": "embedding", "wpe": "positions", "ln_f": "final_norm", "lm_head": "head"}
_TABLES = ("embedding", "positions")
# Masks and tables that are not weights, heads for other tasks, and TensorFlow's optimizer state.
_IGNORED = (
    r"h\.\d+\.attn(\.attention)?\.(bias|masked_bias|causal_mask|embed_positions|scale_attn|sin|cos)|(multiple_choice_head|v_head)\..*"
    r"|global_step|beta[12]_power|.*\.Adam(_1)?"
)
# Training wrappers leave the first two, and OpenAI's graph the third.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|model/)*")
# PyTorch's, Flax's, Keras's and OpenAI's names for a module's two tensors.
_LEAVES = {
    **dict.fromkeys(("weight", "kernel", "scale", "embedding", "embeddings", "gamma", "w", "g"), "weight"),
    **dict.fromkeys(("bias", "beta", "b"), "bias"),
}


def split_thirds(fused: Tensor, _spec: ModelSpec) -> list[Tensor]:
    """Query, key and value, from a tensor whose outputs hold them one after another."""
    axis = len(fused.shape) - 1
    size = fused.shape[axis]
    return [fused.sliced(axis, size * part // 3, size * (part + 1) // 3) for part in range(3)]


def join_thirds(parts: Sequence[Tensor], _spec: ModelSpec) -> Tensor:
    """The inverse of `split_thirds`."""
    return joined(parts, axis=len(parts[0].shape) - 1)


@dataclass(frozen=True)
class ModuleNames:
    """One architecture's modules, each with its role: the canonical name without `layers.N.` and the leaf."""

    layer: Mapping[str, str]  # the modules of a block
    top: Mapping[str, str] = field(default_factory=_TOP.copy)  # those outside the blocks
    base: str = "transformer"  # holds all but the head. A bare model's names omit it.
    blocks: str = "h"
    ignored: str = _IGNORED  # a pattern of names, without `base`
    conv1d: bool = False  # whether PyTorch stores a block's matrices as [inputs, outputs]
    split_qkv: Callable[[Tensor, ModelSpec], Sequence[Tensor]] = split_thirds
    join_qkv: Callable[[Sequence[Tensor], ModelSpec], Tensor] = join_thirds

    def recognises(self, stored: Stored) -> bool:
        """Architectures differ in the module that holds the queries."""
        for stored_name in stored:
            _, role, _ = self._parse(self._bare(stored_name))
            if role in ("query", QKV):
                return True
        return False

    def to_canonical(self, stored: Stored, spec: ModelSpec) -> Iterator[Renamed]:
        for stored_name, tensor in stored.items():
            if not self.ignores(stored_name):
                yield from self._renamed(self._bare(stored_name), stored_name, tensor, spec)

    def from_canonical(self, tensors: Mapping[str, Tensor], spec: ModelSpec, *, flax: bool) -> dict[str, Tensor]:
        """The canonical tensors as transformers stores them, for PyTorch or for Flax."""
        stored = {}
        for module, prefix, role in self._modules(spec.layers):
            for leaf in ("weight", "bias"):
                names = _canonical_names(prefix, role, leaf)
                if names[0] not in tensors:
                    continue
                parts = [tensors[name] for name in names]
                tensor = self.join_qkv(parts, spec) if role == QKV else parts[0]
                stored_leaf = _flax_leaf(role, leaf) if flax else leaf
                stored[f"{module}.{stored_leaf}"] = self._reoriented(tensor, prefix, stored_leaf)
        return stored

    def ignores(self, stored_name: str) -> bool:
        return re.fullmatch(self.ignored, self._bare(stored_name)) is not None

    def module_of(self, role: str) -> str:
        """The stored name of the module outside the blocks that has a role."""
        return next(module for module, _, own_role in self._modules(0) if own_role == role)

    def full_name(self, module: str) -> str:
        """A module's name as `from_canonical` writes it, whichever way a file spells it."""
        prefix, role = self._place(module)
        return self.module_of(role) if role and not prefix else f"{self.base}.{self._bare(module)}"

    def is_table(self, module: str) -> bool:
        _, role = self._place(module)
        return role in _TABLES

    def is_conv1d(self, module: str) -> bool:
        prefix, _ = self._place(module)
        return self.conv1d and bool(prefix)

    def _place(self, module: str) -> tuple[str, str | None]:
        prefix, role, _ = self._parse(self._bare(f"{module}.weight"))
        return prefix, role

    def _renamed(self, name: str, stored_name: str, tensor: Tensor, spec: ModelSpec) -> Iterator[Renamed]:
        prefix, role, stored_leaf = self._parse(name)
        if role is None or stored_leaf not in _LEAVES or not tensor.shape:
            yield Renamed(stored_name, stored_name, tensor)
            return
        leaf = _LEAVES[stored_leaf]
        tensor = tensor.squeezed(1 if leaf == "bias" else 2)  # Keras and OpenAI add an axis
        tensor = self._reoriented(tensor, prefix, stored_leaf)
        parts = self.split_qkv(tensor, spec) if role == QKV else [tensor]
        for canonical_name, part in zip(_canonical_names(prefix, role, leaf), parts, strict=True):
            yield Renamed(canonical_name, stored_name, part)

    def _bare(self, stored_name: str) -> str:
        """A stored name with dots for slashes, and without the wrappers and the base."""
        name = _WRAPPERS.sub("", stored_name).removeprefix(f"{self.base}.")
        return name.replace("/", ".")

    def _parse(self, name: str) -> tuple[str, str | None, str]:
        """A bare name's canonical prefix (empty outside the blocks), its role if it has one, and its leaf."""
        if self.top.get(name) in _TABLES:  # OpenAI's tables have no leaf
            return "", self.top[name], "weight"
        module, _, leaf = name.rpartition(".")
        in_block = re.fullmatch(rf"{self.blocks}\.?(\d+)\.(.+)", module)
        if in_block:
            return f"layers.{in_block[1]}.", self.layer.get(in_block[2]), leaf
        return "", self.top.get(module), leaf

    def _modules(self, layers: int) -> Iterator[tuple[str, str, str]]:
        """Each module's stored name, canonical prefix and role."""
        first_names: dict[str, str] = {}
        for module, role in self.top.items():
            first_names.setdefault(role, module)  # a later name is only read
        for role, module in first_names.items():
            path = module if role == "head" else f"{self.base}.{module}"
            yield path, "", role
        for layer in range(layers):
            for module, role in self.layer.items():
                yield f"{self.base}.{self.blocks}.{layer}.{module}", f"layers.{layer}.", role

    def _reoriented(self, tensor: Tensor, prefix: str, stored_leaf: str) -> Tensor:
        """A tensor turned from its stored orientation to the canonical one, or back.

        PyTorch stores [outputs, inputs], except in a Conv1D, and a `kernel` is always the other way round.
        Shapes cannot tell: square matrices fit either way.
        """
        is_conv1d = self.conv1d and bool(prefix)
        is_kernel = stored_leaf == "kernel"
        return tensor.transposed() if is_conv1d == is_kernel else tensor


def _canonical_names(prefix: str, role: str, leaf: str) -> list[str]:
    parts = _QKV_PARTS if role == QKV else (role,)
    return [f"{prefix}{part}.{leaf}" for part in parts]


def _flax_leaf(role: str, leaf: str) -> str:
    if leaf == "bias":
        return leaf
    if role in _TABLES:
        return "embedding"
    return "scale" if role.endswith("_norm") else "kernel"

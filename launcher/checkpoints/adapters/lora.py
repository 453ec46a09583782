"""Merges a LoRA into its base's tensors, lazily and in float32.

The base is first given the names and orientations of transformers, which the adapter was trained on. So a base in
any format takes an adapter, and a fused matrix is merged before it is split.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

import numpy as np

from launcher.checkpoints.adapters.adapter import Adapter
from launcher.checkpoints.adapters.config import MERGE_IN_PEFT, LoraSettings
from launcher.checkpoints.adapters.names import LOW_RANK, ORIGINALS, TRAINED_COPY, parse_name, several_adapters
from launcher.checkpoints.adapters.patterns import first_matches
from launcher.checkpoints.computed import plus_column, plus_product, with_row_norms
from launcher.checkpoints.layouts.table import TRANSFORMERS_NAMES
from launcher.checkpoints.tensor import FLOAT_TYPES, Tensor, sliceable
from launcher.errors import InputError, brief
from launcher.spec import ModelSpec

Merged = tuple[ModelSpec, dict[str, Tensor]]

_LARGEST_RANK = 16384
_PRECEDENCE = (*ORIGINALS, "", TRAINED_COPY)  # of the copies of one tensor that an adapter may hold: the last wins


def merge_lora(adapter: Adapter, spec: ModelSpec, base: Mapping[str, Tensor], is_tied: bool) -> Merged:
    """The model that a LoRA makes of a base's canonical tensors. `is_tied` is what the base's config says."""
    return _Merge(adapter, spec, base, is_tied).result()


class _Merge:
    def __init__(self, adapter: Adapter, spec: ModelSpec, base: Mapping[str, Tensor], is_tied: bool) -> None:
        assert adapter.config.lora
        self._adapter = adapter
        self._settings: LoraSettings = adapter.config.lora
        self._spec = spec
        self._base = base
        self._is_tied = is_tied
        self._names = TRANSFORMERS_NAMES[spec.family]
        self._embedding = f"{self._names.module_of('embedding')}.weight"
        self._head = f"{self._names.module_of('head')}.weight"
        head = base.get("head.weight", base["embedding.weight"])
        tables = {"embedding.weight": _with_bias(base), "head.weight": head}
        self._stored = self._names.from_canonical({**base, **tables}, spec, flax=False)
        self._changed: dict[str, Tensor] = {}  # by stored name
        self._copies: dict[str, dict[str, Tensor]] = defaultdict(dict)  # by peft's part, then by stored name
        self._factors: dict[str, dict[str, Tensor]] = defaultdict(dict)  # by peft's module, then by PART.LEAF

    def result(self) -> Merged:
        self._sort_tensors()
        self._replace_saved()
        for (module, factors), alpha in zip(self._factors.items(), self._alphas(), strict=True):
            self._add_low_rank(module, factors, alpha)
        self._refuse_tying()
        return self._canonical()

    def _sort_tensors(self) -> None:
        adapter_names = set()
        for stored_name, tensor in self._adapter.tensors.items():
            name = parse_name(stored_name)
            if not name.part and self._names.ignores(f"{name.module}.{name.leaf}"):
                continue
            leaf = "weight" if name.part in LOW_RANK else name.leaf
            target = f"{self._names.full_name(name.module)}.{leaf}"
            if target not in self._stored or "." in name.adapter:
                model = f"a {self._spec.family} of {self._spec.layers} layers"
                self._refuse(f"{model} has no place for {brief(stored_name, 120)}")
            if tensor.dtype.name not in FLOAT_TYPES:
                self._refuse(f"{stored_name} is not {' or '.join(FLOAT_TYPES)}")
            adapter_names.add(name.adapter)
            if len(adapter_names - {""}) > 1:
                raise several_adapters(stored_name, tensor)
            if name.part in LOW_RANK:
                self._factors[name.module][f"{name.part}.{name.leaf}"] = tensor
            else:
                self._copies[name.part][target] = tensor
        if not self._factors:
            self._refuse("it has no lora_A or lora_B")

    def _replace_saved(self) -> None:
        tables = (self._embedding, self._head)
        for part in _PRECEDENCE:
            for name, tensor in self._copies[part].items():
                # A wrapper's original is the base's own parameter, which a tied head shares with the embedding.
                is_shared = self._is_tied and part in ORIGINALS and name in tables
                for target in tables if is_shared else (name,):
                    self._changed[target] = tensor
        for name, tensor in self._changed.items():
            shape = self._stored[name].shape
            first_fixed_axis = 1 if name in tables or name == self._head.replace(".weight", ".bias") else 0
            if len(tensor.shape) != len(shape) or tensor.shape[first_fixed_axis:] != shape[first_fixed_axis:]:
                self._refuse(f"its {name} is {brief(list(tensor.shape))}, but the base's is {list(shape)}")

    def _alphas(self) -> list[float]:
        """The alpha of each adapted module."""
        by_pattern = self._settings.alpha_pattern
        patterns = [pattern for pattern, _ in by_pattern]
        matches = first_matches(patterns, list(self._factors), f"alpha_pattern in {self._adapter.config.path}")
        return [self._settings.alpha if index is None else by_pattern[index][1] for index in matches]

    def _add_low_rank(self, module: str, factors: dict[str, Tensor], alpha: float) -> None:
        target = self._names.full_name(module)
        stored = self._current(f"{target}.weight")
        if len(stored.shape) != 2:
            self._refuse(f"{module} has factors, but is no matrix")
        # fan_in_fan_out is one flag for the whole adapter, so the module decides.
        is_table = self._names.is_table(target)
        is_transposed = is_table or self._names.is_conv1d(target)
        matrix = stored.transposed() if is_transposed else stored  # [outputs, inputs]
        outputs, inputs = matrix.shape
        stem = "lora_embedding" if is_table else "lora"
        rank = self._rank(module, factors.get(f"{stem}_A.weight"))
        self._require_shapes(module, factors, self._factor_shapes(stem, rank, outputs, inputs))
        scale = alpha / (math.sqrt(rank) if self._settings.use_rslora else rank)
        matrix = plus_product(matrix, factors[f"{stem}_B.weight"], factors[f"{stem}_A.weight"], scale)
        if self._settings.use_dora:
            matrix = with_row_norms(matrix, factors["lora_magnitude_vector.weight"])
        self._changed[f"{target}.weight"] = matrix.transposed() if is_transposed else matrix
        if self._settings.lora_bias:
            self._add_bias(f"{target}.bias", factors["lora_B.bias"], scale)

    def _rank(self, module: str, first_factor: Tensor | None) -> int:
        if first_factor is None or not first_factor.shape:
            self._refuse(f"{module} lacks its factor A")
        rank = first_factor.shape[0]
        if not 1 <= rank <= _LARGEST_RANK:
            self._refuse(f"{module} has the rank {rank:,}, not one from 1 to {_LARGEST_RANK:,}")
        return rank

    def _factor_shapes(self, stem: str, rank: int, outputs: int, inputs: int) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {f"{stem}_A.weight": (rank, inputs), f"{stem}_B.weight": (outputs, rank)}
        if self._settings.use_dora:
            shapes["lora_magnitude_vector.weight"] = (outputs,)
        if self._settings.lora_bias:
            shapes["lora_B.bias"] = (outputs,)
        return shapes

    def _require_shapes(self, module: str, factors: dict[str, Tensor], shapes: dict[str, tuple[int, ...]]) -> None:
        if factors.keys() != shapes.keys():
            self._refuse(
                f"{module} has {', '.join(sorted(factors))}, but by use_dora and lora_bias in its config it needs "
                f"{', '.join(sorted(shapes))}"
            )
        for part, shape in shapes.items():
            if factors[part].shape != shape:
                self._refuse(f"{module}.{part} is {brief(list(factors[part].shape))}, but the base needs {list(shape)}")

    def _add_bias(self, name: str, addend: Tensor, scale: float) -> None:
        if name not in self._stored:
            self._refuse(f"lora_bias is on, but the base has no {name} to merge it into")
        bias = self._current(name)

        def read(box: tuple[slice, ...]) -> np.ndarray:
            return bias[box].read().astype(np.float32) + np.float32(scale) * addend[box].read().astype(np.float32)

        self._changed[name] = sliceable(bias.file, bias.shape, np.float32, read)

    def _refuse_tying(self) -> None:
        """Whether peft honours ensure_weight_tying depends on its version and on how the modules were spelled."""
        changes_a_table = self._embedding in self._changed or self._head in self._changed
        if self._settings.ensure_weight_tying and self._is_tied and changes_a_table:
            raise InputError(
                f"{self._adapter.config.path}: ensure_weight_tying is on, and launch does not compute that for an "
                f"adapter that changes the embedding or the head. {MERGE_IN_PEFT}"
            )

    def _canonical(self) -> Merged:
        tensors = dict(self._base)
        spec = self._spec
        if self._embedding in self._changed:
            tensors.pop("embedding.bias", None)
            self._changed[self._head] = self._current(self._head)  # which would otherwise follow the embedding
        for renamed in self._names.to_canonical(self._changed, spec):
            tensors[renamed.name] = renamed.tensor
        spec = replace(
            spec,
            vocab_size=tensors["embedding.weight"].shape[1],
            tied_head="head.weight" not in tensors,
            embedding_bias="embedding.bias" in tensors,
        )
        for name in ("head.weight", "head.bias"):
            if name in tensors and (tensors[name].shape[-1] != spec.vocab_size or not spec.vocab_size):
                self._refuse(
                    f"with it the embedding has {spec.vocab_size} tokens, but {name} has {tensors[name].shape[-1]}. "
                    "An adapter that changes the vocabulary must save both"
                )
        return spec, tensors

    def _current(self, name: str) -> Tensor:
        return self._changed.get(name, self._stored[name])

    def _refuse(self, problem: str) -> NoReturn:
        raise self._adapter.misfit(problem)


def _with_bias(base: Mapping[str, Tensor]) -> Tensor:
    """The embedding as transformers has it, which adds mesh-transformer-jax's bias to each token's vector."""
    table = base["embedding.weight"]
    bias = base.get("embedding.bias")
    return plus_column(table, bias) if bias else table

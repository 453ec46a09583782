"""A pytree's structure and static fields as JSON, with a number in the place of each array."""

import dataclasses
import importlib
from collections.abc import Sequence
from typing import Any

import jax


def describe_tree(tree: object) -> tuple[Any, list[jax.Array]]:
    """A tree's structure, and the arrays that it numbers. An array that is in the tree twice is listed once."""
    arrays = list({id(leaf): leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)}.values())
    numbers = {id(array): number for number, array in enumerate(arrays)}

    def describe(node: Any) -> Any:
        if node is None or isinstance(node, int | float | str):
            return node
        if isinstance(node, jax.Array):
            return {"array": numbers[id(node)]}
        if type(node) is list:
            return [describe(each) for each in node]
        if type(node) is tuple:
            return {"tuple": [describe(each) for each in node]}
        fields = {name: describe(getattr(node, name)) for name in _field_names(type(node))}
        return {"module": type(node).__module__, "class": type(node).__name__, "fields": fields}

    return describe(tree), arrays


def build_tree(structure: Any, arrays: Sequence[object]) -> Any:
    """The tree that `describe_tree` described."""
    if isinstance(structure, list):
        return [build_tree(each, arrays) for each in structure]
    if not isinstance(structure, dict):
        return structure
    if "array" in structure:
        return arrays[structure["array"]]
    if "tuple" in structure:
        return tuple(build_tree(structure["tuple"], arrays))
    _require_own(structure["module"])
    kind = getattr(importlib.import_module(structure["module"]), structure["class"])
    return kind(**{name: build_tree(structure["fields"][name], arrays) for name in _field_names(kind)})


def _field_names(kind: Any) -> Sequence[str]:
    """The fields of one of our dataclasses or named tuples. Any other class is a TypeError."""
    _require_own(kind.__module__)
    if issubclass(kind, tuple):
        return list(kind._fields)
    return [field.name for field in dataclasses.fields(kind)]


def _require_own(module: str) -> None:
    if not module.startswith("launcher."):
        raise TypeError(f"a stored tree cannot hold a class of {module}")

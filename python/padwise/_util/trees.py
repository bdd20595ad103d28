"""Maps a function over the nested containers that hold a batch or a model's outputs."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """Returns a copy of the containers of `tree`, with `function` applied to each leaf.

    Mappings, lists, tuples and dataclasses are containers, unless `is_leaf` says otherwise.
    """
    if is_leaf(tree):
        return function(tree)
    if isinstance(tree, Mapping):
        mapped = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, value in tree.items():
            mapped[key] = map_leaves(function, value, is_leaf)
        return mapped
    if isinstance(tree, list | tuple):
        members = [map_leaves(function, member, is_leaf) for member in tree]
        return getattr(type(tree), "_make", type(tree))(members)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        changed = copy.copy(tree)
        fields = [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)]
        for name in dict.fromkeys([*fields, *getattr(tree, "__dict__", ())]):
            object.__setattr__(changed, name, map_leaves(function, getattr(tree, name), is_leaf))
        return changed
    return tree


def map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    """Applies `function` to each tensor, at any depth."""
    from torch import Tensor

    return map_leaves(function, tree, lambda value: isinstance(value, Tensor))


def map_columns(function: Callable[[Any], Any], batch: Any) -> Any:
    """Applies `function` to each value of nested mappings. A list is one column, and so a leaf."""
    return map_leaves(function, batch, lambda value: not isinstance(value, Mapping))


def tensors_in(tree: Any) -> list[Any]:
    found: list[Any] = []

    def note(tensor: Any) -> Any:
        found.append(tensor)
        return tensor

    map_tensors(note, tree)
    return found

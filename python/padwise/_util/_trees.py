"""The tensors within nested containers."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """A copy of the containers of `tree`, with `function` applied to each tensor."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, Mapping):
        mapped = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for key, value in tree.items():
            mapped[key] = map_tensors(function, value)
        return mapped
    if isinstance(tree, list | tuple):
        members = [map_tensors(function, it) for it in tree]
        return getattr(type(tree), "_make", type(tree))(members)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        changed = copy.copy(tree)
        fields = [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)]
        for name in dict.fromkeys([*fields, *getattr(tree, "__dict__", ())]):
            object.__setattr__(changed, name, map_tensors(function, getattr(tree, name)))
        return changed
    return tree

"""A recipe: what the core makes of a schema's columns, and how that becomes a batch."""

import importlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from padwise import _columns, _native
from padwise._batch import Batch
from padwise._columns import Column
from padwise._errors import DataError
from padwise._schema import Leaf, Path
from padwise._view import View


@dataclass
class Group:
    """Inputs that share a grid. The fields are those of `Group` in rust/core/src/recipe.rs."""

    padding: dict[str, Any] | None
    inputs: list[dict[str, Any]] = field(default_factory=list)
    outputs: list[dict[str, Any]] = field(default_factory=list)
    stored_mask: int | None = None
    documents: dict[str, Any] | None = None
    masking: dict[str, Any] | None = None


class Draft:
    """A recipe being put together."""

    def __init__(self) -> None:
        self.leaves: list[Leaf] = []
        self.groups: list[Group] = []
        #: In the order of the batch: each key, and its Python column or constant if it has one.
        self.entries: dict[Path, Column | bool | None] = {}
        #: Shapes to give the rows of stacked outputs.
        self.shapes: dict[Path, Sequence[int]] = {}
        self._numbers: dict[Path, int] = {}
        self._parents: set[Path] = set()
        self._keys: dict[int, list[Path]] = {}

    def group(self, padding: dict[str, Any] | None) -> Group:
        self.groups.append(Group(padding))
        return self.groups[-1]

    def column(self, leaf: Leaf) -> int:
        """The number by which inputs refer to `leaf`."""
        if leaf.path not in self._numbers:
            self._numbers[leaf.path] = len(self.leaves)
            self.leaves.append(leaf)
        return self._numbers[leaf.path]

    def input(self, group: Group, leaf: Leaf, **more: Any) -> int:
        group.inputs.append({"blocks": [[{"column": self.column(leaf)}]], **more})
        return len(group.inputs) - 1

    def output(self, group: Group, key: Path, content: object, dtype: str, pad: float = 0) -> int:
        self.entry(key, None)
        self._keys.setdefault(id(group), []).append(key)
        group.outputs.append({"content": content, "dtype": dtype, "pad": pad})
        return len(group.outputs) - 1

    def add_flash_attn_kwargs(self, group: Group) -> None:
        for name in _columns.CU_SEQ_LENS:
            self.output(group, (name,), "document_offsets", "int32")
        for name in _columns.MAX_LENGTHS:
            self.output(group, (name,), "longest_document", "int64")

    def entry(self, key: Path, value: Column | bool | None) -> None:
        if key in self.entries or key in self._parents or key[:-1] in self.entries:
            raise DataError(
                f"two outputs would be named {'.'.join(key)!r}; mask_names={{...}} renames or "
                "drops a mask, and columns=[...] leaves a column out"
            )
        self.entries[key] = value
        self._parents.update(key[:end] for end in range(1, len(key)))

    def finish(self, *, pad_nulls: bool, max_bytes: int, return_tensors: str) -> "Recipe":
        spec = {
            "groups": list(map(vars, self.groups)),
            "pad_nulls": pad_nulls,
            "max_bytes": max_bytes,
        }
        paths = [key for group in self.groups for key in self._keys.get(id(group), [])]
        is_final = paths == list(self.entries) and all(len(key) == 1 for key in paths)
        is_final = is_final and not self.shapes
        wrap = importlib.import_module("torch").from_numpy if return_tensors == "pt" else None
        native = _native.Recipe(spec, [key[0] for key in paths] if is_final else paths, Batch, wrap)
        return Recipe(native, tuple(self.leaves), None if is_final else self)


@dataclass(frozen=True)
class Recipe:
    native: _native.Recipe
    leaves: tuple[Leaf, ...]
    #: None if the core's result is the batch already.
    draft: Draft | None

    def columns(self, view: View) -> tuple[_native.Column, ...]:
        return tuple(map(view.stored, self.leaves))


def assemble(draft: Draft, outputs: dict[Any, Any], view: View, indices: Iterable[Any]) -> Batch:
    """Nests the core's outputs, and adds what is no tensor."""
    batch = Batch()
    for key, entry in draft.entries.items():
        value: Any = entry
        if entry is None:
            value = outputs[key]
            if key in draft.shapes:
                value = value.reshape(len(value), *draft.shapes[key])
        elif isinstance(entry, Column):
            value = view.python_values(entry.leaf, indices)
            _columns.check_objects(entry, value)
        parent: dict[str, Any] = batch
        for name in key[:-1]:
            parent = parent.setdefault(name, {})
        parent[key[-1]] = value
    return batch

"""A recipe: what the core makes of a schema's columns, and how that becomes a batch."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from padwise import _native
from padwise._collate import _spec
from padwise._collate._batch import Batch
from padwise._data._view import View
from padwise._schema._roles import Column
from padwise._schema._types import Leaf, Path
from padwise._util import Integers
from padwise._util._messages import Warnings


class Cost(NamedTuple):
    """What rows count against a token budget."""

    widths: Integers
    #: The width of a batch is rounded up to a multiple of this.
    multiple: int = 1
    #: Whether rows are joined end to end, and not padded to the longest.
    joined: bool = False


class PythonColumn(Protocol):
    def values(
        self, outputs: Mapping[Any, Any], view: View, indices: Iterable[Any], warnings: Warnings
    ) -> list[Any]: ...


#: What a key of a batch holds: Python values, a constant, or None for an output of the core.
Entry = PythonColumn | bool | None


@dataclass(frozen=True)
class Assembly:
    """Nests the core's outputs, and adds what is no tensor."""

    #: In the order of the batch.
    entries: dict[Path, Entry]
    #: Shapes to give the rows of outputs, or with a -1 in them the whole outputs.
    shapes: dict[Path, Sequence[int]]

    def batch(
        self, outputs: dict[Any, Any], view: View, indices: Iterable[Any], warnings: Warnings
    ) -> Batch:
        batch = Batch()
        for key, entry in self.entries.items():
            value: Any = entry
            if entry is None:
                value = outputs[key]
                if (shape := self.shapes.get(key)) is not None:
                    value = value.reshape(shape if -1 in shape else (len(value), *shape))
            elif not isinstance(entry, bool):
                value = entry.values(outputs, view, indices, warnings)
            parent: dict[str, Any] = batch
            for name in key[:-1]:
                parent = parent.setdefault(name, {})
            parent[key[-1]] = value
        return batch


@dataclass(frozen=True)
class Recipe:
    native: _native.Recipe
    groups: list[_spec.Group]
    leaves: tuple[Leaf, ...]
    #: None if the core's result is the batch already.
    assembly: Assembly | None
    #: One for each of the core's checks.
    warnings: tuple[str, ...]
    #: The columns that the core reads, if they were given roles.
    columns: tuple[Column, ...]
    #: Those that follow some ids only in the batches where they have their lengths.
    tentative: frozenset[str]

    def cost(self, view: View, main: Column) -> Cost:
        """What each row adds to the grid that `main` decides."""
        for group in self.groups:
            blocks, padding = group["inputs"][0]["blocks"], group["padding"] or {}
            if self.leaves[blocks[0][0]["column"]].path == main.leaf.path:
                break
        else:
            return Cost(view.token_counts(main))

        def lengths(block: list[_spec.Segment]) -> Integers:
            leaves = (self.leaves[segment["column"]] for segment in block)
            return functools.reduce(np.add, (view.lengths(it, main.token_depth) for it in leaves))

        widths = _native.line_widths(functools.reduce(np.maximum, map(lengths, blocks)), padding)
        # A row becomes one line for each block, all of the same width.
        widths *= len(blocks)
        multiple = (padding.get("multiple") or 1) * len(blocks)
        return Cost(widths, multiple, padding.get("joined", False))

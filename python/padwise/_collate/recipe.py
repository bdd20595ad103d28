"""A recipe: what the core makes of a schema's columns, and how that becomes a batch."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from padwise import _native
from padwise._collate.batch import Batch
from padwise._collate.cost import TokenCost, column_cost
from padwise._collate.options import CollateOptions
from padwise._collate.spec import GroupSpec, Padding, Segment
from padwise._data.view import View
from padwise._errors import RowError
from padwise._schema.roles import Column
from padwise._schema.types import Leaf, Path
from padwise._util import Integers
from padwise._util.messages import Warnings


class PythonColumn(Protocol):
    """A column of a batch that Python reads from the view, because the core does not make it."""

    def values(
        self, outputs: Mapping[Any, Any], view: View, indices: Iterable[Any], warnings: Warnings
    ) -> list[Any]: ...


#: What a key of a batch holds: Python values, a constant, or None for an output of the core.
BatchEntry = PythonColumn | bool | None


@dataclass(frozen=True)
class Assembly:
    """Makes a batch from the core's outputs: nests them, and adds the non-tensor entries."""

    #: The entries by key, in the order that they have in the batch.
    entries: dict[Path, BatchEntry]

    def batch(
        self, outputs: dict[Any, Any], view: View, indices: Iterable[Any], warnings: Warnings
    ) -> Batch:
        batch = Batch()
        for key, entry in self.entries.items():
            value: Any = entry
            if entry is None:
                value = outputs[key]
            elif not isinstance(entry, bool):
                value = entry.values(outputs, view, indices, warnings)
            parent: dict[str, Any] = batch
            for name in key[:-1]:
                parent = parent.setdefault(name, {})
            parent[key[-1]] = value
        return batch


class Evidence(NamedTuple):
    """What the rows of one batch have shown that their schema does not, and the recipe must fit."""

    #: The columns that follow some ids by name, but do not have their lengths.
    misfits: frozenset[str] = frozenset()
    #: Whether the stored positions restart, so that the rows are packs.
    has_restarts: bool = False


NO_EVIDENCE = Evidence()


class Finding(NamedTuple):
    """What to say when one of the core's checks finds something."""

    message: str
    #: Whether the batch is right, but wastes work. Otherwise it may be wrong, and is refused.
    is_waste: bool


@dataclass(frozen=True)
class Recipe:
    """The core's recipe for one schema, with what Python needs to run it and finish the batch."""

    native: _native.Recipe
    groups: list[GroupSpec]
    leaves: tuple[Leaf, ...]
    #: This is None if the core's result is already the finished batch.
    assembly: Assembly | None
    #: One for each of the core's checks, in their order.
    findings: tuple[Finding, ...]
    #: The columns that the core reads, if they were given roles.
    columns: tuple[Column, ...]
    #: The names of the columns that are padded and cut with a column of ids only in batches where
    #: their lengths match those of the ids.
    tentative: frozenset[str]
    #: The column of stored positions that makes the rows packs in a batch where it restarts.
    may_restart: str | None
    #: The collator's options, completed from the data's notes.
    options: CollateOptions

    def learn(self, error: RowError, evidence: Evidence) -> Evidence | None:
        """Returns `evidence` with what `error` shows, if another recipe may succeed with that."""
        if error.kind == "restart":
            is_marker = error.column == self.may_restart
            return evidence._replace(has_restarts=True) if is_marker else None
        if error.kind and error.column and error.column in self.tentative:
            return evidence._replace(misfits=evidence.misfits | {error.column})
        return None

    def cost(self, view: View, column: Column) -> TokenCost:
        """Returns how much each row adds to the output that is made from `column`."""
        for group in self.groups:
            for blocks in (input["blocks"] for input in group["inputs"]):
                if self.leaves[blocks[0][0]["column"]].path != column.leaf.path:
                    continue
                if len(blocks) == len(blocks[0]) == 1:
                    return column_cost(view, column, group["padding"])
                return self._cost_of_blocks(view, blocks, group["padding"] or {})
        return column_cost(view, column)

    def _cost_of_blocks(
        self, view: View, blocks: list[list[Segment]], padding: Padding
    ) -> TokenCost:
        def lengths(block: list[Segment]) -> Integers:
            leaves = (self.leaves[segment["column"]] for segment in block)
            return functools.reduce(np.add, map(view.lengths, leaves))

        widths = _native.line_widths(functools.reduce(np.maximum, map(lengths, blocks)), padding)
        # A row becomes one line for each block, all of the same width.
        widths *= len(blocks)
        return TokenCost(widths, (padding.get("multiple") or 1) * len(blocks))

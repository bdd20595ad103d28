"""The columns that hold no numbers, and so stay Python lists in a batch."""

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from padwise._data.view import View
from padwise._errors import DataError
from padwise._schema.names import is_named_as_tokens
from padwise._schema.roles import Column
from padwise._schema.types import Path
from padwise._util.messages import Warnings


@dataclass(frozen=True)
class Objects:
    """A column that goes into the batch unchanged, as a list of Python values."""

    column: Column
    #: The token columns that truncation may cut, each with its maximum length.
    cut_texts: Sequence[tuple[Column, int]]

    def values(
        self, outputs: Mapping[Any, Any], view: View, indices: Iterable[Any], warnings: Warnings
    ) -> list[Any]:
        column = self.column
        cells = view.python_values(column.leaf, indices)
        first = next((cell for cell in cells if _is_list(cell) and len(cell)), None)
        if column.is_labels:
            self._check_labels(cells if first is None else first)
        if first is not None and _holds_token_lists(first[0]):
            warnings.once(
                f"column {column.name!r} is a list of structs, so the token lists in it stay slow "
                "Python lists; store it as a struct of lists of lists, or leave it out with "
                "columns=[...]"
            )
        elif first is not None and self._outlasts_its_tokens(cells, view, indices):
            raise DataError(
                f"column {column.name!r} has an item for each token, but truncation would cut only "
                f'the tokens; roles={{{column.name!r}: "per_token"}} cuts it with them, and '
                "columns=[...] leaves it out"
            )
        return cells

    def _check_labels(self, labels: Iterable[Any]) -> None:
        """Refuses labels that are lists stored as strings."""
        name, first = self.column.name, next((label for label in labels if label is not None), None)
        if isinstance(first, str) and re.match(r"\[\s*-?\d+[\s,\]]", first):
            raise DataError(
                f"column {name!r} holds lists stored as strings; parse them (json.loads) first"
            )

    def _outlasts_its_tokens(self, cells: list[Any], view: View, indices: Iterable[Any]) -> bool:
        """Returns whether `cells` have the lengths of a token column that was cut without them."""
        if not self.cut_texts:
            return False
        lengths = [len(cell) if _is_list(cell) else 0 for cell in cells]
        return any(
            max(lengths) > limit and view.select(indices).token_counts(ids).tolist() == lengths
            for ids, limit in self.cut_texts
        )


@dataclass(frozen=True)
class PerTokenObjects:
    """A column of non-numeric lists, one item for each token, that is cut as its ids are."""

    column: Column
    ids: Column
    #: The key of the output that says which parts of each row truncation keeps. `Content::Kept` in
    #: rust/core/src/recipe.rs describes that output.
    kept: Path

    def values(
        self, outputs: Mapping[Any, Any], view: View, indices: Iterable[Any], warnings: Warnings
    ) -> list[Any]:
        cells = view.python_values(self.column.leaf, indices)
        for row, (length, start, stop, later, end) in enumerate(outputs[self.kept].tolist()):
            cell = [] if cells[row] is None else cells[row]
            if not _is_list(cell) or len(cell) != length:
                raise DataError(
                    f"column {self.column.name!r}, "
                    f'{view.describe_position(view.positions(indices)[row])}: the role "per_token" '
                    f"needs a list as long as that of {self.ids.name!r}"
                )
            if stop - start < length:
                cells[row] = [*cell[start:stop], *cell[later:end]]
        return cells


def _is_list(cell: object) -> bool:
    is_sized = isinstance(cell, Sized) and getattr(cell, "ndim", 1) > 0
    return is_sized and hasattr(cell, "__getitem__") and not isinstance(cell, str | bytes | Mapping)


def _holds_token_lists(member: object) -> bool:
    """Returns whether `member` is a struct with a field that looks like a list of token ids."""
    return isinstance(member, Mapping) and any(
        is_named_as_tokens(str(name))
        and _is_list(value)
        and all(isinstance(item, numbers.Integral) for item in value[:1])
        and len(value) > 0
        for name, value in member.items()
    )

"""How much each row of a column counts against a token budget."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from padwise import _native
from padwise._collate.spec import Padding
from padwise._data.view import View
from padwise._errors import DataError
from padwise._schema.roles import Column
from padwise._util import Integers


class TokenCost(NamedTuple):
    """The size of each row of one column. It mirrors `Cost` in rust/core/src/batching.rs."""

    widths: Integers
    #: The width of a batch is rounded up to a multiple of this.
    multiple: int = 1
    #: Whether rows are joined end to end, and not padded to the longest.
    joined: bool = False
    #: The size of each row along each other axis.
    axes: tuple[Integers, ...] = ()

    @property
    def sizes(self) -> Integers:
        """Returns the size of each row on its own, before its width is rounded up."""
        sizes = self.widths
        for axis in self.axes:
            sizes = sizes * axis
        return sizes


#: One cost for each column that counts against the budget. A batch's size is their sum.
TokenCosts = Sequence[TokenCost]


def column_cost(view: View, column: Column, padding: Padding | None = None) -> TokenCost:
    """Returns the cost of each row of `column`, with the limits of `padding` applied if given."""
    leaf = column.leaf
    if not (leaf.is_numeric and leaf.depth):
        raise DataError(f"column {leaf.name!r} holds {leaf.type}, so it has no length to count")
    lines = column.token_depth if column.is_padded else 0
    widths, axes = view.lengths(leaf, lines), _other_axes(view, column, lines)
    if padding is None:
        return TokenCost(widths, axes=axes)
    multiple, joined = padding.get("multiple") or 1, padding.get("joined", False)
    return TokenCost(_native.line_widths(widths, padding), multiple, joined, axes)


def _other_axes(view: View, column: Column, lines: int) -> tuple[Integers, ...]:
    """Returns each row's size along every axis but the one at depth `lines`.

    That axis is the one that is padded as text. For a row of 3 passages of 100 ids, `lines` is 1,
    and the only other axis has the size 3.
    """
    return tuple(
        view.lengths(column.leaf, depth) if size is None else np.full(len(view), size, np.int64)
        for depth, size in enumerate(column.leaf.sizes)
        if depth != lines
    )

"""What the rows of a column count against a token budget."""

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
    """`Cost` in rust/core/src/batching.rs."""

    widths: Integers
    #: The width of a batch is rounded up to a multiple of this.
    multiple: int = 1
    #: Whether rows are joined end to end, and not padded to the longest.
    joined: bool = False
    #: The size of each row along each other axis.
    axes: tuple[Integers, ...] = ()

    @property
    def sizes(self) -> Integers:
        """What each row comes to alone, before rounding."""
        sizes = self.widths
        for axis in self.axes:
            sizes = sizes * axis
        return sizes


#: The columns of a batch that count, whose sizes are summed.
TokenCosts = Sequence[TokenCost]


def column_cost(view: View, column: Column, padding: Padding | None = None) -> TokenCost:
    leaf = column.leaf
    if not (leaf.is_numeric and leaf.depth):
        raise DataError(f"column {leaf.name!r} holds {leaf.type}, so it has no length to count")
    lines = column.token_depth if column.is_padded else 0
    widths = view.lengths(leaf, lines)
    if padding is None:
        return TokenCost(widths, axes=other_axes(view, column, lines))
    multiple, joined = padding.get("multiple") or 1, padding.get("joined", False)
    return TokenCost(
        _native.line_widths(widths, padding), multiple, joined, other_axes(view, column, lines)
    )


def other_axes(view: View, column: Column, lines: int) -> tuple[Integers, ...]:
    """Those of every level of lists but that at the depth `lines`."""
    return tuple(
        view.lengths(column.leaf, depth) if size is None else np.full(len(view), size, np.int64)
        for depth, size in enumerate(column.leaf.sizes)
        if depth != lines
    )

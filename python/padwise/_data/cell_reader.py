"""Reads single cells as Python values, for a `collate_fn` of the user's that looks into rows."""

from bisect import bisect_right
from contextlib import suppress
from typing import Any

import pyarrow as pa

from padwise import _native
from padwise._data import export
from padwise._data.source import Source
from padwise._errors import DataError
from padwise._schema.types import Leaf, inner_types
from padwise._util import Integers


class CellReader:
    """Reads the cells of one column, at positions in `order`.

    The core makes the values of common types. pyarrow makes the others, and names what is corrupt.
    Only a collator's own input has `Source.objects`, so a light row never needs those.
    """

    def __init__(self, source: Source, order: Integers | None, leaf: Leaf) -> None:
        self._source, self._order, self._leaf = source, order, leaf
        self._starts: list[int] = source.starts.tolist()
        self._imported: dict[int, _native.Objects | None] = {}
        # The core would see only the storage of an extension type.
        kinds = (kind for kind, _ in inner_types(leaf.type))
        self._is_plain = not any(isinstance(kind, pa.BaseExtensionType) for kind in kinds)

    def __call__(self, position: int) -> Any:
        row = position if self._order is None else self._order.item(position)
        chunk = bisect_right(self._starts, row) - 1
        row -= self._starts[chunk]
        if chunk not in self._imported:
            self._imported[chunk] = self._import(chunk)
        if (cells := self._imported[chunk]) and (value := cells.get(row)) is not NotImplemented:
            return value
        return export.gather(self._source, self._leaf, [(chunk, row, 1)]).to_pylist()[0]

    def _import(self, chunk: int) -> _native.Objects | None:
        array = self._source.chunks[chunk][self._leaf.name]
        if self._is_plain and array.type == self._leaf.type:
            with suppress(DataError):
                return _native.Objects(array, self._leaf.name)
        return None

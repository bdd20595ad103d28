"""Views side by side, for columns that do not share a source or an order."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, SupportsIndex

import numpy as np
import pyarrow as pa

from padwise import _native
from padwise._data.packs import PackedColumn
from padwise._data.source_view import SourceView
from padwise._data.view import View
from padwise._schema.types import Leaf
from padwise._schema.unify import cast_array
from padwise._util import Integers
from padwise._util.cached import cached_property
from padwise._util.pickling import Pickled


class Zipped(View):
    """Views of equal length side by side. Each column of `schema` is in one of the `parts`."""

    _pickled = Pickled("zipped views", "parts", "_schema")

    def __init__(self, parts: Sequence[SourceView], schema: pa.Schema) -> None:
        super().__init__(_native.View([len(parts[0])], None, None))
        self.parts, self._schema = parts, schema
        self._part_of = {name: part for part in parts for name in part.fields}

    def _from_data(self, data: dict[str, Any]) -> None:
        Zipped.__init__(self, **data)

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    @cached_property
    def packed(self) -> Mapping[str, PackedColumn]:
        return {name: column for part in self.parts for name, column in part.packed.items()}

    def reordered(self, positions: Integers) -> Self:
        return type(self)([part.reordered(positions) for part in self.parts], self._schema)

    def stored(self, leaf: Leaf) -> _native.Column:
        part = self._part_of[leaf.path[0]]
        return part.native.lend(part.stored(leaf))

    def lengths(self, leaf: Leaf, depth: int = 0, allow_nulls: bool = True) -> Integers:
        return self._part_of[leaf.path[0]].lengths(leaf, depth, allow_nulls)

    def row(self, index: SupportsIndex) -> dict[str, Any]:
        values = {name: value for part in self.parts for name, value in part.row(index).items()}
        return {name: values[name] for name in self.fields}

    def value(self, position: int, name: str) -> Any:
        return self._part_of[name].value(position, name)

    def python_values(self, leaf: Leaf, indices: Iterable[Any]) -> list[Any]:
        return self._part_of[leaf.path[0]].python_values(leaf, indices)

    def take(self, indices: Iterable[Any]) -> pa.RecordBatch:
        positions = self.positions(indices)
        taken = {part: part.take(positions) for part in self.parts}
        arrays = [self._cast(taken[self._part_of[name]][name], name) for name in self.fields]
        return pa.RecordBatch.from_arrays(arrays, schema=self._schema)

    def array(self, name: str, indices: Iterable[Any]) -> pa.Array:
        return self._cast(self._part_of[name].array(name, indices), name)

    def chunked(self, name: str) -> pa.ChunkedArray:
        chunks = [self._cast(chunk, name) for chunk in self._part_of[name].chunked(name).chunks]
        return pa.chunked_array(chunks, self.fields[name].type)

    def _cast(self, array: pa.Array, name: str) -> pa.Array:
        """Casts a part's column to its type in this view's schema.

        The types can differ because joined packs are all widened to fit the largest separator,
        although only some of them may hold it.
        """
        return cast_array(array, self.fields[name].type, name)

    def is_unset(self, name: str) -> bool:
        return self._part_of[name].is_unset(name)

    def row_bytes(self) -> Integers:
        return functools.reduce(np.add, (part.row_bytes() for part in self.parts))

    def documents(self) -> Integers | None:
        return next((part.documents() for part in self.parts if part.packs), None)

    def describe(self, row: int) -> str:
        return self.describe_position(row)

    def describe_position(self, position: int) -> str:
        first = self.parts[0]
        return f"row {position}" if first.packs else first.describe_position(position)

"""A source: record batches end to end, never copied and never concatenated."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from padwise import _native
from padwise._data.fragment import Fragment, Patchwork
from padwise._schema.types import Leaf, Path, empty_batch, is_list, storage_array, unflattened
from padwise._schema.unify import cast_array, unify_schemas
from padwise._util import Integers
from padwise._util.cached import cached_property
from padwise._util.pickling import Picklable, Pickled

#: Importing up to this many chunks into the core takes negligible time.
_FEW_CHUNKS = 64


class Source(Picklable):
    """The rows of several fragments as they are stored, under one schema.

    `order` lists the stored rows in the order in which the user passed them, as for a shuffled
    `datasets.Dataset`. It is None if that is all of them in their stored order.

    `objects` holds the columns of Python input for which the batches have only a placeholder.
    """

    _pickled = Pickled("source", "fragments", "order", "objects")

    def __init__(
        self,
        fragments: Sequence[Fragment],
        order: Integers | None = None,
        objects: Mapping[Path, Sequence[object]] | None = None,
    ) -> None:
        self.fragments, self.order, self.objects = fragments, order, objects or {}
        self.schema = unify_schemas(
            (fragment.name or f"source {number}", batch.schema)
            for number, fragment in enumerate(fragments)
            for batch in fragment.batches
        )
        if any(batch.num_columns < len(self.schema) for own in fragments for batch in own.batches):
            self.fragments = [fragment.with_implied(self.schema) for fragment in fragments]
        chunks = [batch for own in self.fragments for batch in own.batches if batch.num_rows]
        self.chunks = chunks or [empty_batch(self.schema)]
        self.chunk_lens = [chunk.num_rows for chunk in self.chunks]
        self._columns: dict[tuple[Path, int], _native.Column] = {}

    def _from_data(self, data: dict[str, Any]) -> None:
        Source.__init__(self, **data)

    @cached_property
    def starts(self) -> Integers:
        """The first row of each chunk, followed by the total number of rows."""
        return np.cumsum([0, *self.chunk_lens], dtype=np.int64)

    def by_chunk(self, of_fragments: Sequence[int | None]) -> list[int | None]:
        """Takes one value for each fragment, and repeats it for each chunk of that fragment."""
        pairs = zip(self.fragments, of_fragments, strict=True)
        return [value for fragment, value in pairs for batch in fragment.batches if batch.num_rows]

    def column(self, leaf: Leaf) -> _native.Column:
        """Returns the core's handle on a numeric column, importing the column on first use."""
        key = leaf.path, leaf.depth
        if key not in self._columns:
            self._columns[key] = _native.Column(leaf.name, list(self._arrays(leaf)))
        return self._columns[key]

    def is_worth_importing(self, leaf: Leaf, rows: int) -> bool:
        """Returns whether importing a column into the core pays off for reading `rows` rows.

        Importing a chunk takes about as long as copying one row without the core.
        """
        return (leaf.path, leaf.depth) in self._columns or len(self.chunks) <= _FEW_CHUNKS + rows

    def _arrays(self, leaf: Leaf) -> Iterator[pa.Array]:
        """Yields the column's array in each chunk, cast if the core cannot read it as stored."""
        last_type, readable = None, False
        for chunk in self.chunks:
            array = member(chunk[leaf.path[0]], leaf.path)
            if leaf.depth > 1 and isinstance(leaf.type, pa.FixedShapeTensorType):
                array = unflattened(cast_array(array, leaf.type, leaf.name), leaf.sizes)
            if last_type is None or array.type != last_type:
                last_type, readable = array.type, _is_readable(array.type, leaf)
            if not readable:
                array = cast_array(array, leaf.type, leaf.name)
            yield _with_offsets(array) if leaf.depth > 1 or not len(array) else array

    def locate(self, row: int) -> tuple[Fragment, int]:
        """Returns the fragment that holds `row`, and the row's number within that fragment."""
        for fragment in self.fragments:
            if row < fragment.rows:
                return fragment, row
            row -= fragment.rows
        raise IndexError("the source has no such row")

    def describe(self, row: int) -> str:
        """Names a stored row as the user knows it, such as "row 12 (row 2 of b.parquet)"."""
        given = row if self.order is None else int(np.argmax(self.order == row))
        if row >= self.starts[-1]:
            return f"row {given}"
        fragment, row = self.locate(row)
        if isinstance(fragment, Patchwork) and fragment.runs:
            return fragment.describe(row)
        if fragment.name is None:
            return f"row {given}"
        in_file = f"row {fragment.first_row + row} of {fragment.name}"
        is_whole_file = fragment.origin is not None
        return f"row {given} ({in_file})" if is_whole_file and given != row else in_file


def _is_readable(kind: pa.DataType, leaf: Leaf) -> bool:
    found = Leaf.of(leaf.path, kind)
    return found.depth == leaf.depth and (found.is_numeric or found.kind == "null")


def is_read_as_stored(kind: pa.DataType, leaf: Leaf) -> bool:
    """Returns whether the core can read `leaf` from arrays of type `kind` without conversion."""
    return not isinstance(leaf.type, pa.FixedShapeTensorType) and _is_readable(kind, leaf)


def _with_offsets(array: pa.Array) -> pa.Array:
    """Returns `array` with its empty levels rebuilt, so that every list level has offsets.

    Arrow lets an empty list array leave out its offsets, but arrow-rs cannot import such an array.
    """
    if not len(array):
        return pa.nulls(0, array.type)
    if not is_list(array.type) or (values := _with_offsets(inner := array.values)) is inner:
        return array
    buffers, rows = array.buffers()[: array.type.num_buffers], len(array)
    return pa.Array.from_buffers(array.type, rows, buffers, offset=array.offset, children=[values])


def member(array: pa.Array, path: Path) -> pa.Array:
    """Follows `path[1:]` into the struct `array`. A member of a null struct is null."""
    for name in path[1:]:
        array = storage_array(array)
        index = array.type.get_field_index(name) if pa.types.is_struct(array.type) else -1
        array = array.flatten()[index] if index >= 0 else pa.nulls(len(array))
    return array

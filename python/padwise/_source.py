"""A source: record batches end to end, never copied and never concatenated."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from padwise import _native, _schema
from padwise._cached import cached_property
from padwise._errors import DataError
from padwise._schema import Leaf, Path

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Piece:
    """Batches from one origin. An empty piece needs an empty batch to have a schema."""

    batches: Sequence[pa.RecordBatch]
    #: The file, and the row in it that the piece starts at.
    name: str | None = None
    first_row: int = 0
    #: Reads the batches again, so that a pickle need not hold them.
    reopen: Callable[[], Sequence[pa.RecordBatch]] | None = field(default=None, repr=False)

    @cached_property
    def rows(self) -> int:
        return sum(batch.num_rows for batch in self.batches)

    def select(self, names: list[str]) -> "Piece":
        reopen = self.reopen and functools.partial(_select, self.reopen, names)
        return Piece(_select(lambda: self.batches, names), self.name, self.first_row, reopen)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.reopen:
            return _reopen, (self.reopen, self.rows, self.name, self.first_row)
        # Pickling a slice would copy all of its parent. IPC writes only the slice.
        return _deserialize, (list(map(_serialize, self.batches)), self.name, self.first_row)


def _select(read: Callable[[], Sequence[pa.RecordBatch]], names: list[str]) -> list[pa.RecordBatch]:
    return [batch.select(names) for batch in read()]


def _reopen(
    reopen: Callable[[], Sequence[pa.RecordBatch]], rows: int, name: str | None, first_row: int
) -> Piece:
    piece = Piece(reopen(), name, first_row, reopen)
    if piece.rows != rows:
        raise DataError(f"{name or 'a file'} has changed since it was opened; open it again")
    return piece


def _serialize(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(
        sink, batch.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)
    ) as to:
        to.write_batch(batch)
    return sink.getvalue()


def _deserialize(streams: list[pa.Buffer], name: str | None, first_row: int) -> Piece:
    return Piece([pa.ipc.open_stream(each).read_next_batch() for each in streams], name, first_row)


def table_batches(table: pa.Table) -> list[pa.RecordBatch]:
    """The chunks of `table`, cut where any column has a boundary. At least one."""
    batches: list[pa.RecordBatch] = table.to_batches()
    return batches or [empty_batch(table.schema)]


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


class Source:
    """`order` holds the rows as the user passed them, where that is not all of them in turn.

    `objects` holds, for Python input, the columns that Arrow has only a placeholder for.
    """

    def __init__(
        self,
        pieces: Sequence[Piece],
        order: Integers | None = None,
        objects: Mapping[Path, Sequence[object]] | None = None,
    ) -> None:
        self.pieces, self.order, self.objects = pieces, order, objects or {}
        self.schema = _schema.unify(
            (piece.name or f"source {number}", batch.schema)
            for number, piece in enumerate(pieces)
            for batch in piece.batches
        )
        chunks = [batch for piece in pieces for batch in piece.batches if batch.num_rows]
        self.chunks = chunks or [empty_batch(self.schema)]
        self.chunk_lens = [chunk.num_rows for chunk in self.chunks]
        self._columns: dict[tuple[Path, int], _native.Column] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Source, (self.pieces, self.order, self.objects)

    @cached_property
    def starts(self) -> Integers:
        """The first row of each chunk, then the number of rows."""
        return np.cumsum([0, *self.chunk_lens], dtype=np.int64)

    def column(self, leaf: Leaf) -> _native.Column:
        """The core's handle on a numeric column, imported when first needed."""
        key = leaf.path, leaf.depth
        if key not in self._columns:
            self._columns[key] = _native.Column(leaf.name, list(self._arrays(leaf)))
        return self._columns[key]

    def _arrays(self, leaf: Leaf) -> Iterator[pa.Array]:
        last_type, readable = None, False
        for chunk in self.chunks:
            array = member(chunk[leaf.path[0]], leaf.path)
            if last_type is None or array.type != last_type:
                last_type, found = array.type, Leaf.of(leaf.path, array.type)
                readable = found.depth == leaf.depth and (found.is_numeric or found.kind == "null")
            if not readable:
                array = _schema.cast(array, leaf.type, leaf.name)
            yield _with_offsets(array) if leaf.depth > 1 or not len(array) else array

    def describe(self, row: int) -> str:
        """Names a row as the user knows it."""
        given = row if self.order is None else int(np.argmax(self.order == row))
        for piece in self.pieces:
            if row < piece.rows:
                break
            row -= piece.rows
        else:
            return f"row {given}"
        if piece.name is None:
            return f"row {given}"
        in_file = f"row {piece.first_row + row} of {piece.name}"
        is_whole_file = piece.reopen is not None
        return f"row {given} ({in_file})" if is_whole_file and given != row else in_file


def _with_offsets(array: pa.Array) -> pa.Array:
    """Arrow lets an empty list array leave out its offsets, but arrow-rs cannot import that."""
    if not len(array):
        return pa.nulls(0, array.type)
    if not _schema.is_list(array.type) or (values := _with_offsets(inner := array.values)) is inner:
        return array
    buffers, rows = array.buffers()[: array.type.num_buffers], len(array)
    return pa.Array.from_buffers(array.type, rows, buffers, offset=array.offset, children=[values])


def member(array: pa.Array, path: Path) -> pa.Array:
    """Follows `path[1:]` into the struct `array`. A member of a null struct is null."""
    for name in path[1:]:
        array = _schema.storage_array(array)
        index = array.type.get_field_index(name) if pa.types.is_struct(array.type) else -1
        array = array.flatten()[index] if index >= 0 else pa.nulls(len(array))
    return array


def join(sources: Sequence[tuple[Sequence[Piece], Integers | None]]) -> Source:
    """One source of several, each given as its pieces and the order of their rows."""
    pieces = [piece for own, _ in sources for piece in own]
    if len(sources) == 1 or all(order is None for _, order in sources):
        return Source(pieces, sources[0][1] if sources else None)
    orders, start = [], 0
    for own, order in sources:
        rows = sum(piece.rows for piece in own)
        orders.append(start + (np.arange(rows) if order is None else order))
        start += rows
    return Source(pieces, np.concatenate(orders))

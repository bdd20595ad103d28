"""A view: which rows of a source, in which order, joined how. It never changes."""

import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Self, SupportsIndex

import numpy as np
import pyarrow as pa

from padwise import _columns, _export, _native, _schema
from padwise._cached import cached_property
from padwise._columns import Column
from padwise._errors import DataError
from padwise._packing import Packs
from padwise._schema import Leaf, Path
from padwise._source import Integers, Piece, Source, member

MutableMapping.register(_native.Row)

#: Bounds the plan of a batch, which takes more memory than very short rows do.
_MAX_BATCH_DOCUMENTS = 16_384


class View(_native.View):
    """`order` picks among the packs if there are any, else among the rows of the source."""

    source: Source
    order: Integers | None
    packs: Packs | None
    #: By the options that made them, the recipes that collate this view, with their columns.
    prepared: dict[object, Any]

    def __new__(cls, source: Source, order: Integers | None, packs: Packs | None) -> Self:
        arrays = None
        if packs is not None:
            offsets, rows, starts = map(_share, (packs.offsets, packs.rows, packs.starts))
            separated = packs.options.separator is not None
            arrays = offsets, rows, starts, packs.options.length, separated
        self = super().__new__(cls, source.chunk_lens, _share(order), arrays)
        self.source, self.order, self.packs, self.prepared = source, order, packs, {}
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (self.source, self.order, self.packs)

    @classmethod
    def of(cls, source: Source) -> Self:
        return cls(source, source.order, None)

    def select(self, positions: Integers) -> "View":
        order = positions if self.order is None else self.order[positions]
        return View(self.source, order, self.packs)

    def opened(self, columns: Sequence[str] | None) -> tuple[Sequence[Piece], Integers | None]:
        """The view as part of another source. Only packs have to be copied for that."""
        pieces, order = self.source.pieces, self.order
        if self.packs:
            pieces, order = [Piece(list(self.batches()))], None
        if columns is not None:
            names = _columns.require(self.names, columns)
            pieces = [piece.select(names) for piece in pieces]
        return pieces, order

    @cached_property
    def schema(self) -> pa.Schema:
        return self.packs.schema(self.source.schema.metadata) if self.packs else self.source.schema

    @cached_property
    def names(self) -> dict[str, None]:
        return dict.fromkeys(self.schema.names)

    @cached_property
    def columns(self) -> Mapping[Path, Column]:
        return _columns.classify(self.schema, strict=False)

    def stored(self, leaf: Leaf) -> _native.Column:
        """The core's handle on a column of this view."""
        return self.source.column(self.packs.columns[leaf.name][0].leaf if self.packs else leaf)

    def source_rows(self, indices: Iterable[Any]) -> Integers:
        positions = self.positions(indices)
        return positions if self.order is None else self.order[positions]

    def token_counts(self, column: Column, allow_nulls: bool = True) -> Integers:
        """For each row, the length of its longest list of tokens."""
        return self.lengths(column, column.token_depth, allow_nulls)

    def lengths(self, column: Column, depth: int = 0, allow_nulls: bool = True) -> Integers:
        leaf = column.leaf
        if not leaf.depth:
            raise DataError(f"column {leaf.name!r} holds {leaf.type}, not lists")
        if self.packs:
            counts_pieces = leaf.name not in self.packs.columns
            lengths = np.diff(self.packs.offsets) if counts_pieces else self.packs.sizes.copy()
        elif leaf.is_numeric:
            return self.list_lengths(self.stored(leaf), depth, allow_nulls)
        else:
            lists = (member(chunk[leaf.path[0]], leaf.path) for chunk in self.source.chunks)
            lengths = np.concatenate([_schema.list_lengths(each) for each in lists])
        return self._ordered(lengths)

    def _ordered(self, values: Integers) -> Integers:
        return values if self.order is None else values[self.order]

    def row(self, index: SupportsIndex) -> dict[str, Any]:
        if self.packs:
            return dict(self.take([index]).to_pylist()[0])
        row = self.source_rows([index])[0]
        chunk = int(self.source.starts.searchsorted(row, "right")) - 1
        runs = [(chunk, int(row - self.source.starts[chunk]), 1)]
        return {
            field.name: _export.gather(self.source, (field.name,), field.type, runs)[0].as_py()
            for field in self.schema
        }

    def python_values(self, leaf: Leaf, indices: Iterable[Any]) -> list[Any]:
        rows = self.source_rows(indices)
        if (objects := self.source.objects.get(leaf.path)) is not None:
            return [objects[row] for row in rows.tolist()]
        runs = _export.runs_of(self.source, rows)
        return list(_export.gather(self.source, leaf.path, leaf.type, runs).to_pylist())

    def take(self, indices: Iterable[Any]) -> pa.RecordBatch:
        """A copy of the rows that shares no buffer with the source."""
        positions = self.positions(indices)
        if self.packs:
            return self._take_packs(self.packs, positions)
        runs = functools.cache(lambda: _export.runs_of(self.source, self.source_rows(positions)))
        arrays = []
        for field in self.schema:
            leaf = Leaf.of((field.name,), field.type)
            if _export.can_fill(leaf) and not (column := self.stored(leaf)).has_nulls:
                arrays.append(_export.fill(self, column, positions, leaf)[0])
            else:
                arrays.append(_export.gather(self.source, leaf.path, leaf.type, runs()))
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def _take_packs(self, packs: Packs, positions: Integers) -> pa.RecordBatch:
        arrays = []
        for name, (column, at_separator) in packs.columns.items():
            leaf = Leaf.of((name,), self.schema.field(name).type)
            array, pieces = _export.fill(
                self, self.stored(leaf), positions, leaf, column.features, at_separator
            )
            arrays.append(array)
        arrays += [pieces] if packs.options.boundaries else []
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def row_bytes(self) -> Integers:
        """About how large each row is once it is copied out."""
        if self.packs:
            token = sum(
                max(column.leaf.values.bit_width // 8, 1) * int(np.prod(column.features))
                for column in self.columns.values()
                if column.name in self.packs.columns
            )
            pieces = 4 * np.diff(self.packs.offsets) * bool(self.packs.options.boundaries)
            return self._ordered(self.packs.sizes * token + pieces + 4 * len(self.schema))
        sizes = np.zeros(self.source.starts[-1], np.int64)
        for start, chunk in zip(self.source.starts, self.source.chunks, strict=False):
            for array in chunk.columns:
                sizes[start : start + len(array)] += _export.row_bytes(array)
        return self._ordered(sizes)

    def batches(self, max_bytes: int = 64 << 20) -> Iterator[pa.RecordBatch]:
        """All rows, in batches of about `max_bytes` at most, or of one row. At least one batch."""
        sizes, start = self.row_bytes(), 0
        if self.packs:
            documents = self._ordered(np.diff(self.packs.offsets))
            np.maximum(sizes, documents * (max_bytes // _MAX_BATCH_DOCUMENTS), out=sizes)
        while True:
            ahead = np.cumsum(sizes[start : start + _MAX_BATCH_DOCUMENTS])
            end = min(start + max(int(ahead.searchsorted(max_bytes, "right")), 1), len(sizes))
            yield self.take(np.arange(start, end))
            if (start := end) == len(sizes):
                return

    def describe(self, row: int) -> str:
        """Names a row of the source."""
        described = self.source.describe(row)
        if self.packs or self.order is None or self.order is self.source.order:
            return described
        return f"{described} (row {np.argmax(self.order == row)} of this view)"

    def warn_without_target(self, column: str, row: int) -> None:
        # The row is left out, so that Python shows the warning once and not for every batch.
        warnings.warn(
            f"truncation left a row with no target in {column!r}, so it adds nothing to the loss; "
            "raise max_length, or try the other truncation_side",
            stacklevel=4,
        )


def _share(values: Integers | None) -> pa.Array | None:
    """Lends an array to the core, which reads it without the GIL."""
    if values is None:
        return None
    values.flags.writeable = False
    return pa.array(values, pa.int64())

"""A view of one source: its rows, or packs of them, in some order."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, SupportsIndex, TypeVar

import numpy as np
import pyarrow as pa

from padwise import _native
from padwise._data import export
from padwise._data.cell_reader import CellReader
from padwise._data.fragment import Fragment
from padwise._data.packs import PackedColumn, Packs, packed_columns, packed_schema
from padwise._data.source import Source, member
from padwise._data.view import View
from padwise._errors import DataError, RowError
from padwise._schema.classify import classify
from padwise._schema.types import Leaf, list_lengths
from padwise._schema.unify import cast_array
from padwise._util import Integers
from padwise._util.cached import cached_property
from padwise._util.pickling import Pickled

T = TypeVar("T")

#: The size that `row_bytes` assumes for a feature axis whose type does not fix one. It is that of a
#: bounding box.
_ASSUMED_AXIS_SIZE = 4


class SourceView(View):
    """The rows of one source, or packs of them, in some order.

    `order` holds indices of packs if the view has packs, and otherwise of the source's rows. None
    stands for all of them in turn.
    """

    _pickled = Pickled("source view", "source", "order", "packs")

    def __init__(self, source: Source, order: Integers | None, packs: Packs | None) -> None:
        self.source, self.order, self.packs = source, order, packs
        arrays = None
        if packs is not None:
            offsets, rows, starts = map(_share, (packs.offsets, packs.rows, packs.starts))
            separators = source.by_chunk(packs.separators_of(len(source.fragments)))
            arrays = offsets, rows, starts, _share(packs.sizes), separators
        super().__init__(_native.View(source.chunk_lens, _share(order), arrays))
        self._readers: dict[str, CellReader] = {}

    def _from_data(self, data: dict[str, Any]) -> None:
        SourceView.__init__(self, **data)

    @classmethod
    def of(cls, source: Source) -> Self:
        """Returns a view of `source` in the order in which the user passed its rows."""
        return cls(source, source.order, None)

    @classmethod
    def of_fragment(cls, fragment: Fragment) -> Self:
        return cls.of(Source([fragment]))

    @classmethod
    def of_batches(cls, batches: Sequence[pa.RecordBatch]) -> Self:
        """Returns a view of `batches`, which have no name and no origin."""
        return cls.of_fragment(Fragment(batches))

    def reordered(self, positions: Integers) -> Self:
        order = positions if self.order is None else self.order[positions]
        return type(self)(self.source, order, self.packs)

    @cached_property
    def schema(self) -> pa.Schema:
        if self.packs is None:
            return self.source.schema
        metadata = self.source.schema.metadata
        return packed_schema(self.packed, self.packs.options, metadata)

    @cached_property
    def packed(self) -> Mapping[str, PackedColumn]:
        if self.packs is None:
            return {}
        columns, separator = classify(self.source.schema), self.packs.options.separator
        return packed_columns(columns, self.packs.names, separator)

    def stored(self, leaf: Leaf) -> _native.Column:
        return self.source.column(self.packed[leaf.name].column.leaf if self.packs else leaf)

    def source_rows(self, indices: Iterable[Any]) -> Integers:
        """Returns the source row at each of `indices` or, in a packed view, the pack's number."""
        positions = self.positions(indices)
        return positions if self.order is None else self.order[positions]

    def lengths(self, leaf: Leaf, depth: int = 0, allow_nulls: bool = True) -> Integers:
        if not leaf.depth:
            raise DataError(f"column {leaf.name!r} holds {leaf.type}, not lists")
        if self.packs and leaf.name in self.packs.names:
            if depth:
                # This is a feature axis, which has the same size in all documents but empty ones.
                documents = self.of(self.source).lengths(self.packed[leaf.name].column.leaf, depth)
                return np.full(len(self), documents.max(initial=0), np.int64)
            return self._ordered(self.packs.sizes).copy()
        if self.packs:
            return self._documents(self.packs)
        if leaf.is_numeric:
            return self._call(self.native.lengths, self.stored(leaf), depth, allow_nulls)
        lists = (member(chunk[leaf.path[0]], leaf.path) for chunk in self.source.chunks)
        return self._ordered(np.concatenate([list_lengths(array) for array in lists]))

    def documents(self) -> Integers | None:
        return None if self.packs is None else self._documents(self.packs)

    def _documents(self, packs: Packs) -> Integers:
        return self._ordered(packs.offsets[1:]) - self._ordered(packs.offsets[:-1])

    def _ordered(self, values: Integers) -> Integers:
        """Takes a value for each pack or source row, and returns them in this view's order."""
        return values if self.order is None else values[self.order]

    def _call(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls into the core, and turns a `RowError` into an error that names the row."""
        try:
            return function(*arguments)
        except RowError as error:
            raise error.named(self.describe) from None

    def row(self, index: SupportsIndex) -> dict[str, Any]:
        if self.packs:
            return dict(self.take([index]).to_pylist()[0])
        return {name: self.python_values(leaf, [index])[0] for name, leaf in self.fields.items()}

    def value(self, position: int, name: str) -> Any:
        if self.packs:
            return self.row(position)[name]
        if name not in self._readers:
            self._readers[name] = CellReader(self.source, self.order, self.fields[name])
        return self._readers[name](position)

    def python_values(self, leaf: Leaf, indices: Iterable[Any]) -> list[Any]:
        rows = self.source_rows(indices)
        if (objects := self.source.objects.get(leaf.path)) is not None:
            return [objects[row] for row in rows.tolist()]
        runs = export.runs_of(self.source, rows)
        return list(export.gather(self.source, leaf, runs).to_pylist())

    def take(self, indices: Iterable[Any]) -> pa.RecordBatch:
        positions = self.positions(indices)
        if self.packs:
            return self._call(self._take_packs, positions)
        arrays = self._call(self._take_rows, self.fields.values(), positions)
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def array(self, name: str, indices: Iterable[Any]) -> pa.Array:
        if self.packs:
            return self.take(indices)[name]
        return self._call(self._take_rows, [self.fields[name]], self.positions(indices))[0]

    def chunked(self, name: str) -> pa.ChunkedArray:
        type = self.fields[name].type
        if self.packs or self.order is not None:
            return pa.chunked_array([self.array(name, piece) for piece in self.pieces()], type)
        chunks = [cast_array(chunk[name], type, name) for chunk in self.source.chunks]
        return pa.chunked_array(chunks, type)

    def is_unset(self, name: str) -> bool:
        if self.packs or (name,) in self.source.objects:
            return False
        return all(chunk[name].null_count == len(chunk) for chunk in self.source.chunks)

    def _core_reads(self, leaf: Leaf) -> bool:
        """Returns whether the core, and not pyarrow, should copy the rows of this column."""
        is_worthwhile = export.can_fill(leaf) and self.source.is_worth_importing(leaf, len(self))
        return is_worthwhile and not self.stored(leaf).has_nulls

    def _take_rows(self, leaves: Iterable[Leaf], positions: Integers) -> list[pa.Array]:
        runs = functools.cache(lambda: export.runs_of(self.source, self.source_rows(positions)))
        arrays = []
        for leaf in leaves:
            if self._core_reads(leaf):
                arrays.append(export.fill(self.native, (self.stored(leaf),), positions, leaf)[0])
            else:
                arrays.append(export.gather(self.source, leaf, runs()))
        return arrays

    def _take_packs(self, positions: Integers) -> pa.RecordBatch:
        assert self.packs is not None
        arrays = []
        for name, packed in self.packed.items():
            read = [self.fields[name], *([packed.ids] if packed.ids else [])]
            array, pieces = export.fill(
                self.native,
                tuple(map(self.stored, read)),
                positions,
                read[0],
                features=packed.column.features,
                separator=packed.separator(read.index),
                null=packed.column.null,
            )
            arrays.append(array)
        arrays += [pieces] if self.packs.options.boundaries else []
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def row_bytes(self) -> Integers:
        if (packs := self.packs) is None:
            return export.row_bytes(self.source, self.order)
        token = sum(
            max(leaf.values.bit_width // 8, 1)
            * math.prod(size or _ASSUMED_AXIS_SIZE for size in leaf.sizes[1:])
            for leaf in map(self.fields.__getitem__, self.packed)
        )
        lengths = 4 * self._documents(packs) if packs.options.boundaries else 0
        return np.asarray(self._ordered(packs.sizes) * token + lengths + 4 * len(self.schema))

    def describe(self, row: int) -> str:
        described = self.source.describe(row)
        if self.packs or self.order is None or self.order is self.source.order:
            return described
        return f"{described} (row {np.argmax(self.order == row)} of this view)"

    def describe_position(self, position: int) -> str:
        return self.describe(int(self.source_rows([position])[0]))


def _share(values: Integers | None) -> pa.Array | None:
    """Wraps an array for the core. It becomes read-only, as the core reads it without the GIL."""
    if values is None:
        return None
    values.flags.writeable = False
    return pa.array(values, pa.int64())

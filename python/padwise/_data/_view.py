"""A view: which rows of a source, in which order, joined how. It never changes."""

import functools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, SupportsIndex, TypeVar

import numpy as np
import pyarrow as pa

from padwise import _native
from padwise._data import _export, _packed_columns
from padwise._data._packed_columns import PackedColumn
from padwise._data._packs import Packs
from padwise._data._source import Fragment, Source, join, member
from padwise._errors import DataError, RowError
from padwise._schema import _columns, _roles, _types
from padwise._schema._roles import Column
from padwise._schema._types import Leaf, Path
from padwise._util import Integers
from padwise._util._cached import cached_property

T = TypeVar("T")

#: Small enough to stay in the processor's cache between being copied and being used.
CACHED_BATCH_BYTES = 4 << 20
#: Bounds the plan of a batch, which takes more memory than very short rows do.
_MAX_BATCH_DOCUMENTS = 16_384
#: The size to expect of packed features whose type does not give it.
_BOX = 4


class View:
    """`order` picks among the packs if there are any, else among the rows of the source.

    A *position* counts the rows of the view, and a *row* those of the source.
    """

    def __init__(self, source: Source, order: Integers | None, packs: Packs | None) -> None:
        self.source, self.order, self.packs = source, order, packs
        arrays = None
        if packs is not None:
            offsets, rows, starts = map(_share, (packs.offsets, packs.rows, packs.starts))
            separated = packs.options.separator is not None
            arrays = offsets, rows, starts, packs.options.length, separated
        self.native = _native.View(source.chunk_lens, _share(order), arrays)
        #: By collator, the recipe for this view, with its columns.
        self.prepared: dict[object, Any] = {}
        self._readers: dict[str, Callable[[int], list[Any]]] = {}

    def __len__(self) -> int:
        return len(self.native)

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (self.source, self.order, self.packs)

    @classmethod
    def of(cls, source: Source) -> Self:
        return cls(source, source.order, None)

    @classmethod
    def joined(cls, views: Sequence["View"]) -> Self:
        return cls.of(join([view.opened(None) for view in views]))

    def positions(self, indices: Iterable[Any]) -> Integers:
        """Checked indices, with negative ones resolved."""
        if isinstance(indices, range):
            self.native.positions([*indices[:1], *indices[-1:]])
            indices = np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
        return self.native.positions(indices)

    def shuffled(self, seed: int) -> "View":
        return self._reordered(_native.permutation(len(self), seed))

    def select(self, indices: Iterable[Any]) -> "View":
        return self._reordered(self.positions(indices))

    def _reordered(self, positions: Integers) -> "View":
        order = positions if self.order is None else self.order[positions]
        return View(self.source, order, self.packs)

    def opened(self, columns: Sequence[str] | None) -> tuple[Sequence[Fragment], Integers | None]:
        """The view as part of another source. Only packs have to be copied for that."""
        fragments, order = self.source.fragments, self.order
        if self.packs:
            fragments, order = [Fragment(list(self.batches()), copy_of=self)], None
        if columns is not None:
            names = _columns.require(self.fields, columns)
            fragments = [fragment.select(names) for fragment in fragments]
        return fragments, order

    def with_columns(self, names: Sequence[str]) -> "View":
        return View.of(join([self.opened(names)]))

    @cached_property
    def schema(self) -> pa.Schema:
        if self.packs is None:
            return self.source.schema
        metadata = self.source.schema.metadata
        return _packed_columns.schema_of(self.packed, self.packs.options, metadata)

    @cached_property
    def packed(self) -> Mapping[str, PackedColumn]:
        """The packed columns. A view without packs has none."""
        if self.packs is None:
            return {}
        columns, separator = _roles.classify(self.source.schema), self.packs.options.separator
        return _packed_columns.packed_columns(columns, self.packs.names, separator)

    @cached_property
    def fields(self) -> dict[str, Leaf]:
        """The columns by name, with structs left whole."""
        return {field.name: Leaf.of((field.name,), field.type) for field in self.schema}

    @cached_property
    def columns(self) -> Mapping[Path, Column]:
        return _roles.classify(self.schema)

    def stored(self, leaf: Leaf) -> _native.Column:
        """The core's handle on a column of this view."""
        return self.source.column(self.packed[leaf.name].column.leaf if self.packs else leaf)

    def source_rows(self, indices: Iterable[Any]) -> Integers:
        positions = self.positions(indices)
        return positions if self.order is None else self.order[positions]

    def token_counts(self, column: Column, allow_nulls: bool = True) -> Integers:
        """For each row, the length of its longest list of tokens."""
        return self.lengths(column.leaf, column.token_depth, allow_nulls)

    def lengths(self, leaf: Leaf, depth: int = 0, allow_nulls: bool = True) -> Integers:
        if not leaf.depth:
            raise DataError(f"column {leaf.name!r} holds {leaf.type}, not lists")
        if self.packs and leaf.name in self.packs.names:
            if depth:  # of features, which are alike in all documents but for empty ones
                documents = View.of(self.source).lengths(self.packed[leaf.name].column.leaf, depth)
                return np.full(len(self), documents.max(initial=0), np.int64)
            return self._ordered(self.packs.sizes).copy()
        if self.packs:
            return self._documents(self.packs)
        if leaf.is_numeric:
            return self._call(self.native.lengths, self.stored(leaf), depth, allow_nulls)
        lists = (member(chunk[leaf.path[0]], leaf.path) for chunk in self.source.chunks)
        return self._ordered(np.concatenate([_types.list_lengths(each) for each in lists]))

    def _documents(self, packs: Packs) -> Integers:
        return self._ordered(packs.offsets[1:]) - self._ordered(packs.offsets[:-1])

    def _ordered(self, values: Integers) -> Integers:
        return values if self.order is None else values[self.order]

    def _call(self, function: Callable[..., T], *arguments: object) -> T:
        """Calls into the core, and names the row of an error."""
        try:
            return function(*arguments)
        except RowError as error:
            raise error.named(self.describe) from None

    def row(self, index: SupportsIndex) -> dict[str, Any]:
        if self.packs:
            return dict(self.take([index]).to_pylist()[0])
        return {name: self.python_values(leaf, [index])[0] for name, leaf in self.fields.items()}

    def value(self, position: int, name: str) -> Any:
        """One cell, for a light row. Plain numbers come from the core, which is much faster."""
        leaf = self.fields[name]
        if self.packs:
            return self.row(position)[name]
        if name not in self._readers:
            if leaf.values in (pa.bool_(), pa.uint64()) or not self._core_reads(leaf, rows=0):
                return self.python_values(leaf, [position])[0]
            column, floats = self.stored(leaf), leaf.kind == "float"
            self._readers[name] = functools.partial(self.native.numbers, column, floats)
        numbers = self._call(self._readers[name], position)
        return numbers if leaf.sizes else numbers[0]

    def _core_reads(self, leaf: Leaf, rows: int) -> bool:
        is_worthwhile = _export.can_fill(leaf) and self.source.is_worth_importing(leaf, rows)
        return is_worthwhile and not self.stored(leaf).has_nulls

    def python_values(self, leaf: Leaf, indices: Iterable[Any]) -> list[Any]:
        rows = self.source_rows(indices)
        if (objects := self.source.objects.get(leaf.path)) is not None:
            return [objects[row] for row in rows.tolist()]
        runs = _export.runs_of(self.source, rows)
        return list(_export.gather(self.source, leaf.path, leaf.type, runs).to_pylist())

    def take(self, indices: Iterable[Any]) -> pa.RecordBatch:
        """A copy of the rows that shares no buffer with the source."""
        positions = self.positions(indices)
        return self._call(self._take_packs if self.packs else self._take_rows, positions)

    def _take_rows(self, positions: Integers) -> pa.RecordBatch:
        runs = functools.cache(lambda: _export.runs_of(self.source, self.source_rows(positions)))
        arrays = []
        for leaf in self.fields.values():
            if self._core_reads(leaf, len(self)):
                arrays.append(_export.fill(self.native, (self.stored(leaf),), positions, leaf)[0])
            else:
                arrays.append(_export.gather(self.source, leaf.path, leaf.type, runs()))
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def _take_packs(self, positions: Integers) -> pa.RecordBatch:
        assert self.packs is not None
        arrays = []
        for name, packed in self.packed.items():
            read = [self.fields[name], *([packed.ids] if packed.ids else [])]
            array, pieces = _export.fill(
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
        """About how large each row is once it is copied out."""
        if (packs := self.packs) is None:
            return _export.row_bytes(self.source, self.order)
        token = sum(
            max(leaf.values.bit_width // 8, 1) * math.prod(it or _BOX for it in leaf.sizes[1:])
            for leaf in map(self.fields.__getitem__, self.packed)
        )
        lengths = 4 * self._documents(packs) if packs.options.boundaries else 0
        return np.asarray(self._ordered(packs.sizes) * token + lengths + 4 * len(self.schema))

    def batches(self, max_bytes: int = 64 << 20) -> Iterator[pa.RecordBatch]:
        """All rows, in batches of about `max_bytes` at most, or of one row. At least one batch."""
        for positions in self.pieces(max_bytes):
            yield self.take(positions)

    def pieces(self, max_bytes: int) -> Generator[range, None, None]:
        """The positions of each of `batches`."""
        sizes = self.row_bytes()
        if self.packs:
            planning = self._documents(self.packs) * (max_bytes // _MAX_BATCH_DOCUMENTS)
            sizes = np.maximum(sizes, planning)
        start = 0
        while True:
            ahead = np.cumsum(sizes[start : start + _MAX_BATCH_DOCUMENTS])
            end = min(start + max(int(ahead.searchsorted(max_bytes, "right")), 1), len(sizes))
            yield range(start, end)
            if (start := end) == len(sizes):
                return

    def describe(self, row: int) -> str:
        """Names a row of the source."""
        described = self.source.describe(row)
        if self.packs or self.order is None or self.order is self.source.order:
            return described
        return f"{described} (row {np.argmax(self.order == row)} of this view)"

    def describe_position(self, position: int) -> str:
        return self.describe(int(self.source_rows([position])[0]))


def _share(values: Integers | None) -> pa.Array | None:
    """Lends an array to the core, which reads it without the GIL."""
    if values is None:
        return None
    values.flags.writeable = False
    return pa.array(values, pa.int64())

"""The base class of all views."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, Self, SupportsIndex

import numpy as np
import pyarrow as pa

from padwise import _native
from padwise._data.packs import PackedColumn, Packs
from padwise._schema.classify import classify
from padwise._schema.roles import Column
from padwise._schema.types import Leaf, Path
from padwise._util import Integers
from padwise._util.cached import cached_property
from padwise._util.pickling import Picklable

#: A batch of this size stays in the processor's cache between being copied and being used.
CACHED_BATCH_BYTES = 4 << 20
#: The most documents in a batch. This bounds the batch's plan, which takes more memory than the
#: rows themselves if they are very short.
MAX_BATCH_DOCUMENTS = 16_384


class View(Picklable, ABC):
    """An order over the rows of a source, or over packs of them.

    A *position* is an index into a view, and a row number is an index into a source. In a reversed
    view of 10 rows, position 0 is row 9.
    """

    #: The plan of the packs, if `pack` made this view. Any other view acts like stored rows.
    packs: Packs | None = None

    def __init__(self, native: _native.View) -> None:
        self.native = native
        #: Caches each collator's recipe for this view, with the columns that the recipe reads.
        self.prepared: dict[object, Any] = {}

    def __len__(self) -> int:
        return len(self.native)

    @property
    @abstractmethod
    def schema(self) -> pa.Schema: ...

    @property
    @abstractmethod
    def packed(self) -> Mapping[str, PackedColumn]:
        """The columns whose rows are put together from several documents."""

    @abstractmethod
    def reordered(self, positions: Integers) -> Self:
        """Returns a view of the rows at `positions`, like `select` but without checking them.

        The new view may keep the array, so the caller must not change it afterwards.
        """

    @abstractmethod
    def stored(self, leaf: Leaf) -> _native.Column:
        """Returns the core's handle on a column of this view."""

    @abstractmethod
    def lengths(self, leaf: Leaf, depth: int = 0, allow_nulls: bool = True) -> Integers:
        """Returns the length of each row's longest list at `depth`, where 0 is the outermost."""

    @abstractmethod
    def row(self, index: SupportsIndex) -> dict[str, Any]: ...

    @abstractmethod
    def value(self, position: int, name: str) -> Any:
        """Returns one cell as a Python value, for a light row."""

    @abstractmethod
    def python_values(self, leaf: Leaf, indices: Iterable[Any]) -> list[Any]:
        """Returns the Python values at `indices` of a column that is not packed."""

    @abstractmethod
    def take(self, indices: Iterable[Any]) -> pa.RecordBatch:
        """Returns a copy of the rows at `indices` that shares no buffer with the source."""

    @abstractmethod
    def array(self, name: str, indices: Iterable[Any]) -> pa.Array:
        """Returns one column of the batch that `take` would return."""

    @abstractmethod
    def chunked(self, name: str) -> pa.ChunkedArray:
        """Returns a whole column, which is copied only if the source stores it differently."""

    @abstractmethod
    def is_unset(self, name: str) -> bool:
        """Returns whether a column is null in every row of its source."""

    @abstractmethod
    def row_bytes(self) -> Integers:
        """Estimates the bytes that each row takes once it is copied out."""

    @abstractmethod
    def documents(self) -> Integers | None:
        """Returns the number of documents in each row, or None if no column is packed."""

    @abstractmethod
    def describe(self, row: int) -> str:
        """Names a row for the user, given the row number in a `RowError` from the core."""

    @abstractmethod
    def describe_position(self, position: int) -> str:
        """Names the row at `position` for an error message."""

    @cached_property
    def fields(self) -> dict[str, Leaf]:
        """The columns by name, with structs left whole."""
        return {field.name: Leaf.of((field.name,), field.type) for field in self.schema}

    @cached_property
    def columns(self) -> Mapping[Path, Column]:
        """The columns and struct members with their roles, by their key in a batch."""
        return classify(self.schema)

    def positions(self, indices: Iterable[Any]) -> Integers:
        """Checks that `indices` are in range, and returns them with negative ones resolved."""
        if isinstance(indices, range):
            self.native.positions([*indices[:1], *indices[-1:]])
            indices = np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
        return self.native.positions(indices)

    def shuffled(self, seed: int) -> Self:
        return self.reordered(_native.permutation(len(self), seed))

    def select(self, indices: Iterable[Any]) -> Self:
        return self.reordered(self.positions(indices))

    def token_counts(self, column: Column, allow_nulls: bool = True) -> Integers:
        """Returns the length of each row's longest list of tokens."""
        return self.lengths(column.leaf, column.token_depth, allow_nulls)

    def batches(self, max_bytes: int = 64 << 20) -> Iterator[pa.RecordBatch]:
        """Yields copies of all rows, in batches of at most about `max_bytes`.

        A larger row gets a batch of its own. An empty view yields one empty batch.
        """
        for positions in self.pieces(max_bytes):
            yield self.take(positions)

    def pieces(self, max_bytes: int = 64 << 20, start: int = 0) -> Generator[range, None, None]:
        """Yields the positions of each batch that `batches` would yield, from `start` on."""
        sizes = self.row_bytes()
        if (documents := self.documents()) is not None:
            sizes = np.maximum(sizes, documents * (max_bytes // MAX_BATCH_DOCUMENTS))
        while True:
            ahead = np.cumsum(sizes[start : start + MAX_BATCH_DOCUMENTS])
            end = min(start + max(int(ahead.searchsorted(max_bytes, "right")), 1), len(sizes))
            yield range(start, end)
            if (start := end) == len(sizes):
                return

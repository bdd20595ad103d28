"""What every view can do."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, Self, SupportsIndex

import numpy as np
import pyarrow as pa

from padwise import _native
from padwise._data.packs import PackedColumn, Packs
from padwise._schema.roles import Column, classify
from padwise._schema.types import Leaf, Path
from padwise._util import Integers
from padwise._util.cached import cached_property
from padwise._util.pickling import Picklable

#: Small enough to stay in the processor's cache between being copied and being used.
CACHED_BATCH_BYTES = 4 << 20
#: Bounds the plan of a batch, which takes more memory than very short rows do.
MAX_BATCH_DOCUMENTS = 16_384


class View(Picklable, ABC):
    """A *position* counts the rows of a view, and a *row* those of a source."""

    #: Set where the view is what `pack` made. Any other acts as stored rows do.
    packs: Packs | None = None

    def __init__(self, native: _native.View) -> None:
        self.native = native
        #: By collator, the recipe for this view, with its columns.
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
        """As `select`, for positions that are checked, and that the view may keep."""

    @abstractmethod
    def stored(self, leaf: Leaf) -> _native.Column:
        """The core's handle on a column of this view."""

    @abstractmethod
    def lengths(self, leaf: Leaf, depth: int = 0, allow_nulls: bool = True) -> Integers:
        """For each row, the length of its longest list at `depth`."""

    @abstractmethod
    def row(self, index: SupportsIndex) -> dict[str, Any]: ...

    @abstractmethod
    def value(self, position: int, name: str) -> Any:
        """One cell, for a light row."""

    @abstractmethod
    def python_values(self, leaf: Leaf, indices: Iterable[Any]) -> list[Any]:
        """Those of a column that is not packed."""

    @abstractmethod
    def take(self, indices: Iterable[Any]) -> pa.RecordBatch:
        """A copy of the rows that shares no buffer with the source."""

    @abstractmethod
    def array(self, name: str, indices: Iterable[Any]) -> pa.Array:
        """One column of `take`."""

    @abstractmethod
    def chunked(self, name: str) -> pa.ChunkedArray:
        """A whole column, which is copied only if it does not lie so in the source."""

    @abstractmethod
    def is_unset(self, name: str) -> bool:
        """Whether a column is null in every row of its source."""

    @abstractmethod
    def row_bytes(self) -> Integers:
        """About how large each row is once it is copied out."""

    @abstractmethod
    def documents(self) -> Integers | None:
        """How many make up each row, if any column is packed."""

    @abstractmethod
    def describe(self, row: int) -> str:
        """Names the row of an error that the core gave for this view."""

    @abstractmethod
    def describe_position(self, position: int) -> str: ...

    @cached_property
    def fields(self) -> dict[str, Leaf]:
        """The columns by name, with structs left whole."""
        return {field.name: Leaf.of((field.name,), field.type) for field in self.schema}

    @cached_property
    def columns(self) -> Mapping[Path, Column]:
        return classify(self.schema)

    def positions(self, indices: Iterable[Any]) -> Integers:
        """Checked indices, with negative ones resolved."""
        if isinstance(indices, range):
            self.native.positions([*indices[:1], *indices[-1:]])
            indices = np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
        return self.native.positions(indices)

    def shuffled(self, seed: int) -> Self:
        return self.reordered(_native.permutation(len(self), seed))

    def select(self, indices: Iterable[Any]) -> Self:
        return self.reordered(self.positions(indices))

    def token_counts(self, column: Column, allow_nulls: bool = True) -> Integers:
        """For each row, the length of its longest list of tokens."""
        return self.lengths(column.leaf, column.token_depth, allow_nulls)

    def batches(self, max_bytes: int = 64 << 20) -> Iterator[pa.RecordBatch]:
        """All rows, in batches of about `max_bytes` at most, or of one row. At least one batch."""
        for positions in self.pieces(max_bytes):
            yield self.take(positions)

    def pieces(self, max_bytes: int = 64 << 20) -> Generator[range, None, None]:
        """The positions of each of `batches`."""
        sizes = self.row_bytes()
        if (documents := self.documents()) is not None:
            sizes = np.maximum(sizes, documents * (max_bytes // MAX_BATCH_DOCUMENTS))
        start = 0
        while True:
            ahead = np.cumsum(sizes[start : start + MAX_BATCH_DOCUMENTS])
            end = min(start + max(int(ahead.searchsorted(max_bytes, "right")), 1), len(sizes))
            yield range(start, end)
            if (start := end) == len(sizes):
                return

"""What a save needs of the rows that it writes, so that it can go on where an earlier one ended."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa


class Position(NamedTuple):
    """Names a row: it comes `offset` rows after a stream's `cursor`, or after the start."""

    cursor: Any = None
    offset: int = 0

    def after(self, rows: int) -> "Position":
        return self._replace(offset=self.offset + rows)


class Piece(NamedTuple):
    batch: pa.RecordBatch
    #: The position of the batch's first row.
    start: Position

    def without_first(self, rows: int) -> "Piece":
        return Piece(self.batch.slice(rows), self.start.after(rows))


Pieces = Generator[Piece, None, None]


@dataclass(frozen=True)
class Savable:
    """The rows of a dataset, a stream or a cache entry, as a save reads them."""

    #: Yields the rows from a position on. It is called only after all arguments have been checked.
    read: Callable[[Position], Pieces]
    #: Returns plain data that changes whenever the rows may have.
    key: Callable[[], object] = lambda: None
    #: Whether `key` takes no time worth mentioning. Then even a save that was not asked to be
    #: resumable can be resumed after a kill.
    has_cheap_key: bool = False
    #: The schema and the number of rows are None unless they are known in advance.
    schema: pa.Schema | None = None
    rows: int | None = None


def counted_from(start: Position, batches: Generator[pa.RecordBatch, None, None]) -> Pieces:
    """Returns the pieces for `batches`, whose first row is at `start`."""
    with closing(batches):
        for batch in batches:
            yield Piece(batch, start)
            start = start.after(len(batch))

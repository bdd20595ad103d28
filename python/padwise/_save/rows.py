"""What a save needs of the rows that it writes, so that it can go on where an earlier one ended."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa


class RowAddress(NamedTuple):
    """Names a row: it comes `offset` rows after a stream's `cursor`, or after the start."""

    cursor: Any = None
    offset: int = 0

    def after(self, rows: int) -> "RowAddress":
        return self._replace(offset=self.offset + rows)


class Portion(NamedTuple):
    batch: pa.RecordBatch
    #: The address of the batch's first row.
    start: RowAddress

    def without_first(self, rows: int) -> "Portion":
        return Portion(self.batch.slice(rows), self.start.after(rows))


Portions = Generator[Portion, None, None]


@dataclass(frozen=True)
class Savable:
    """The rows of a dataset, a stream or a cache entry, as a save reads them."""

    #: Yields the rows from an address on. It is called only after all arguments have been checked.
    read: Callable[[RowAddress], Portions]
    #: Returns plain data that changes whenever the rows may have.
    key: Callable[[], object] = lambda: None
    #: Whether `key` takes no time worth mentioning. Then even a save that was not asked to be
    #: resumable can be resumed after a kill.
    has_cheap_key: bool = False
    #: The schema and the number of rows are None unless they are known in advance.
    schema: pa.Schema | None = None
    rows: int | None = None


def counted_from(start: RowAddress, batches: Generator[pa.RecordBatch, None, None]) -> Portions:
    """Returns the portions for `batches`, whose first row is at `start`."""
    with closing(batches):
        for batch in batches:
            yield Portion(batch, start)
            start = start.after(len(batch))

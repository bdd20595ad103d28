"""Adds the columns that a file implies but does not store.

Those are the keys of its partition, and a named pandas index that is only described as a range.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
import pyarrow as pa

from padwise._errors import DataError
from padwise._files.file import File
from padwise._files.formats.arrow import ArrowFile, ArrowStream
from padwise._files.formats.format import ColumnChoice, Format
from padwise._files.formats.parquet import Parquet
from padwise._files.storage.content import Content
from padwise._schema.metadata import as_unasked, index_ranges

T = TypeVar("T")


def with_stored_columns(
    call: Callable[[ColumnChoice], T], format: Format, content: Content, columns: ColumnChoice
) -> T:
    """Calls `call` with those of `columns` that the file itself has to supply.

    If there are none, one stored column stands in, since it gives the number of rows.
    """
    if columns is None:
        return call(None)
    unasked = {key for key, _, _ in content.file.partition}
    has_metadata = isinstance(format, Parquet | ArrowFile | ArrowStream)
    if unasked.isdisjoint(columns):
        # An index is looked for only after a failure, so that other reads parse one footer.
        try:
            return call(columns)
        except DataError:
            if not has_metadata or index_ranges(format.schema(content)).keys().isdisjoint(columns):
                raise
    if has_metadata:
        unasked |= index_ranges(format.schema(content)).keys()
    names = format.names(content)
    stored = [name for name in columns if name in names or name not in unasked]
    return call(stored or names[:1] or None)


def with_unasked_columns(
    batch: pa.RecordBatch, file: File, indices: Mapping[str, range], columns: ColumnChoice
) -> pa.RecordBatch:
    """Appends the unasked columns among `columns`. `indices` start at the batch's first row."""
    for name, values in indices.items():
        own = values[: len(batch)]
        batch = _appended(batch, name, pa.array(np.arange(own.start, own.stop, own.step)))
    for key, type, value in file.partition:
        if columns is None or key in columns:
            batch = _appended(batch, key, pa.repeat(pa.scalar(value, type), len(batch)))
    return batch


def _appended(batch: pa.RecordBatch, name: str, array: pa.Array) -> pa.RecordBatch:
    """Returns `batch` with one more column, unless it stores one of that name."""
    if name in batch.schema.names:
        return batch
    return batch.append_column(as_unasked(pa.field(name, array.type)), array)

"""Reads a file of any format, whole or in parts."""

import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import pyarrow as pa

from padwise._files.file import File, Part, require_rows
from padwise._files.formats import FORMATS, format_of
from padwise._files.storage.content import opened
from padwise._files.storage.retry import Retry
from padwise._files.unasked import with_stored_columns, with_unasked_columns
from padwise._schema.choosing import columns_to_read, with_chosen_columns
from padwise._schema.metadata import index_names, index_ranges, unasked_columns
from padwise._schema.types import empty_batch
from padwise._schema.unify import with_null_columns

_LARGEST_COPIED = 256 * 2**20


def read(file: File, columns: Sequence[str] | None) -> list[pa.RecordBatch]:
    """Returns all rows of a file, memory-mapped if its format allows.

    A file that has columns gives at least one batch, even if it has no rows.
    """
    with opened(file) as content:
        format = format_of(content)
        schema, stream = with_stored_columns(
            lambda stored: format.read_all(content, stored), format, content, columns
        )
        batches = list(stream)
    require_rows(file, file.rows, sum(map(len, batches)))
    if not batches and schema.names:
        batches = [empty_batch(schema)]
    return _chosen(file, list(_completed(Part.whole(file), schema, batches, columns)), columns)


def _completed(
    part: Part, schema: pa.Schema, batches: Iterable[pa.RecordBatch], columns: Sequence[str] | None
) -> Iterator[pa.RecordBatch]:
    """Yields all the batches of `part`, with the columns that its file implies."""
    indices = {}
    for name, values in index_ranges(schema).items() if part.file.keeps_index else ():
        if name not in schema.names and (columns is None or name in columns):
            first_rows, rows = _first_rows(part.file)
            # As in pyarrow, a range of another length is left over from some other table.
            if len(values) == rows:
                indices[name] = values[first_rows[part.span] if part.span else 0 :]
    for batch in batches:
        yield with_unasked_columns(batch, part.file, indices, columns)
        indices = {name: values[len(batch) :] for name, values in indices.items()}


@functools.lru_cache(maxsize=64)
def _first_rows(file: File) -> tuple[dict[range | None, int], int]:
    """Returns the first row of each part of a file by the part's span, and the number of rows."""

    def count(part: Part) -> int:
        with opened(file) as content:
            return sum(map(len, format_of(content).read(content, None, part.span)[1]))

    listed = parts(file, None)
    *starts, rows = accumulate((part.rows or count(part) for part in listed), initial=0)
    return {part.span: start for part, start in zip(listed, starts, strict=True)}, rows


def _chosen(
    file: File, batches: list[pa.RecordBatch], columns: Sequence[str] | None
) -> list[pa.RecordBatch]:
    if batches and columns is None and not file.keeps_index:
        index = index_names(batches[0].schema)
        columns = [name for name in columns_to_read(batches[0].schema, None) if name not in index]
    return with_chosen_columns(batches, columns)


def parts(
    file: File, columns: Sequence[str] | None, *, cancelled: threading.Event | None = None
) -> list[Part]:
    """Returns parts that together hold each row once. A file without rows may have no parts."""
    retry = Retry(file.retries, cancelled or threading.Event())
    return list(retry.again(file.name, lambda: _parts(file, columns, retry)))


def counted_parts(
    file: File, columns: Sequence[str] | None, *, cancelled: threading.Event | None = None
) -> list[Part]:
    """Returns what `parts` does, with row counts wherever they can be had without decoding."""
    listed = parts(file, columns, cancelled=cancelled)
    if not (file.is_local and listed and listed[0].rows is None and listed[0].format):
        return listed
    with opened(file) as content:
        return FORMATS[listed[0].format].counted(content, listed)


def _parts(file: File, columns: Sequence[str] | None, retry: Retry) -> list[Part]:
    if not file.seekable:
        return [Part.whole(file)]
    with opened(file, retry) as content:
        format = format_of(content)
        if content.codec:
            return [Part.whole(file)]
        return with_stored_columns(
            lambda stored: format.parts(content, stored), format, content, columns
        )


def read_part(
    part: Part,
    columns: Sequence[str] | None,
    *,
    cancelled: threading.Event | None = None,
    copies: bool = False,
) -> Iterator[pa.RecordBatch]:
    """Yields the rows of a part, in bounded memory.

    Setting `cancelled` makes remote reads end with an OSError. With `copies`, the rows are not
    mapped, and so stay as they are if their file changes, unless the part is too large to copy.
    """
    retry = Retry(part.file.retries, cancelled or threading.Event())
    copies = copies and part.size <= _LARGEST_COPIED
    return retry.again(part.file.name, lambda: _read_part(part, columns, retry, copies))


def _read_part(
    part: Part, columns: Sequence[str] | None, retry: Retry, copies: bool
) -> Iterator[pa.RecordBatch]:
    rows = 0
    with opened(part.file, retry, copies) as content:
        format = FORMATS[part.format] if part.format else format_of(content)
        schema, batches = with_stored_columns(
            lambda stored: format.read(content, stored, part.span), format, content, columns
        )
        for batch in _completed(part, schema, _with_earlier_columns(batches), columns):
            content.require_unchanged()
            rows += len(batch)
            yield from _chosen(part.file, [batch], columns)
    require_rows(part.file, part.rows, rows)


def _with_earlier_columns(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yields the batches that have rows, with nulls for any column that only earlier ones had."""
    names: dict[str, None] = {}
    for batch in filter(len, batches):
        names.update(dict.fromkeys(batch.schema.names))
        yield with_null_columns(batch, list(names))


def schema_of(file: File, columns: Sequence[str] | None = None) -> pa.Schema:
    """Returns a file's schema for display. It is a guess if the format stores no types."""
    with opened(file) as content:
        format = format_of(content)
        schema = with_stored_columns(
            lambda stored: format.schema(content, stored), format, content, columns
        )
    if not schema.names:
        return schema
    empty = next(_completed(Part.whole(file), schema, [empty_batch(schema)], columns))
    return (empty if columns is None else with_chosen_columns([empty], columns)[0]).schema


def can_map(file: File) -> bool:
    """Returns whether `read` maps the rows without a copy, judging by the first batch."""
    if not file.is_local:
        return False
    with opened(file) as content:
        format = format_of(content)
        if content.codec or not format.may_be_mapped:
            return False
        first = next(filter(len, format.read(content, None, None)[1]), None)
        return first is None or format.is_mapped(file, first)


def is_mapped(part: Part, batch: pa.RecordBatch) -> bool:
    """Returns whether a batch of `part` is memory-mapped, and so takes no memory of its own."""
    stored = batch.drop_columns(unasked_columns(batch.schema))
    return part.format is not None and FORMATS[part.format].is_mapped(part.file, stored)

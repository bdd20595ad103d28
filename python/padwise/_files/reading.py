"""Reading a file of any format, whole or in parts."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress

import pyarrow as pa

from padwise._errors import DataError
from padwise._files.file import File, Part, require_rows
from padwise._files.formats import FORMATS, format_of
from padwise._files.storage.content import opened
from padwise._files.storage.retry import Retry
from padwise._files.tables import partition_keys
from padwise._schema.names import with_chosen_columns
from padwise._schema.types import empty_batch
from padwise._schema.unify import with_null_columns
from padwise._util.messages import columns_option, warn


def read(file: File, columns: Sequence[str] | None) -> list[pa.RecordBatch]:
    """Returns all rows of a file, memory-mapped if its format allows.

    A file that has columns gives at least one batch, even if it has no rows.
    """
    with opened(file, Retry(file.retries)) as content:
        schema, stream = format_of(content).read_all(content, columns)
        batches = list(stream)
    require_rows(file, file.rows, sum(map(len, batches)))
    if not batches and schema.names:
        batches = [empty_batch(schema)]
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
    with opened(file, Retry()) as content:
        return FORMATS[listed[0].format].counted(content, listed)


def _parts(file: File, columns: Sequence[str] | None, retry: Retry) -> list[Part]:
    if not file.seekable:
        return [Part.whole(file)]
    with opened(file, retry) as content:
        format = format_of(content)
        return [Part.whole(file)] if content.codec else format.parts(content, columns)


def read_part(
    part: Part, columns: Sequence[str] | None, *, cancelled: threading.Event | None = None
) -> Iterator[pa.RecordBatch]:
    """Yields the rows of a part, in bounded memory.

    Setting `cancelled` makes remote reads end with an OSError.
    """
    retry = Retry(part.file.retries, cancelled or threading.Event())
    return retry.again(part.file.name, lambda: _read_part(part, columns, retry))


def _read_part(part: Part, columns: Sequence[str] | None, retry: Retry) -> Iterator[pa.RecordBatch]:
    rows = 0
    names: dict[str, None] = {}
    with opened(part.file, retry) as content:
        format = FORMATS[part.format] if part.format else format_of(content)
        _, batches = format.read(content, columns, part.span)
        for batch in filter(len, batches):
            rows += len(batch)
            names.update(dict.fromkeys(batch.schema.names))
            yield from with_chosen_columns([with_null_columns(batch, list(names))], columns)
    require_rows(part.file, part.rows, rows)


def schema_of(file: File) -> pa.Schema:
    """Returns a file's schema for display. It is a guess if the format stores no types."""
    with opened(file, Retry(file.retries)) as content:
        return format_of(content).schema(content)


def warn_of_lost_columns(files: Sequence[File], columns: Sequence[str] | None) -> None:
    """Warns of a column whose values exist only in folder names such as label=0."""
    by_name = {file.name: file for file in files} if columns is None else {}
    for key, name in partition_keys(by_name).items():
        if key not in (_column_names(by_name[name]) or ()):
            warn(
                f"{name} lies in a folder that gives the column {key!r}, and only the "
                "columns within files are read; to keep it, pass pyarrow.parquet."
                f"read_table(folder), or else name the others with {columns_option()}"
            )


def _column_names(file: File) -> list[str] | None:
    """Returns a file's column names, or None if that fails or would take a whole download.

    A failure is not raised here, because reading the rows will report it.
    """
    if file.is_local or file.seekable:
        with suppress(DataError, OSError), opened(file, Retry()) as content:
            return format_of(content).names(content)
    return None


def can_map(file: File) -> bool:
    """Returns whether `read` maps the rows without a copy, judging by the first batch."""
    if not file.is_local:
        return False
    with opened(file, Retry()) as content:
        format = format_of(content)
        if content.codec or not format.may_be_mapped:
            return False
        first = next(filter(len, format.read(content, None, None)[1]), None)
        return first is None or format.is_mapped(file, first)


def is_mapped(part: Part, batch: pa.RecordBatch) -> bool:
    """Returns whether a batch of `part` is memory-mapped, and so takes no memory of its own."""
    return part.format is not None and FORMATS[part.format].is_mapped(part.file, batch)

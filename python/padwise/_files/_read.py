"""Reading a file of any format, whole or in parts."""

import threading
from collections.abc import Iterator, Sequence
from itertools import accumulate

import pyarrow as pa

from padwise import _schema
from padwise._errors import DataError
from padwise._files import _arrow, _json, _parquet
from padwise._files._content import opened
from padwise._files._file import File, Part, require_rows
from padwise._files._retry import Retry
from padwise._files._sniff import format_of

_FORMATS = {
    "parquet": (_parquet.parts, _parquet.read),
    "arrow file": (_arrow.file_parts, _arrow.read_file),
    "arrow stream": (_arrow.stream_parts, _arrow.read_stream),
    "json lines": (_json.parts, _json.read),
    "json": (_json.parts, _json.read),
}


def read(file: File, columns: Sequence[str] | None) -> tuple[pa.Schema, list[pa.RecordBatch]]:
    """All of a file. Uncompressed local Arrow is mapped, and anything else decoded.

    The schema of a JSON file with no rows has no columns, unless some were chosen.
    """
    with opened(file, Retry()) as content:
        format = format_of(content)
        schema, stream = _FORMATS[format][1](content, columns, None)
        batches = list(stream)
    require_rows(file, file.rows, sum(map(len, batches)))
    if batches and format in ("json lines", "json"):
        return _unified(file, with_same_columns(batches))
    return schema, batches


def _unified(file: File, blocks: list[pa.RecordBatch]) -> tuple[pa.Schema, list[pa.RecordBatch]]:
    """Each block of JSON has its own types. Casting them also refuses to round an integer."""
    starts = accumulate(map(len, blocks), initial=0)
    try:
        schema = _schema.unify(
            (f"the rows from {start}", block.schema)
            for block, start in zip(blocks, starts, strict=False)
        )
        return schema, [_schema.conform(block, schema) for block in blocks]
    except DataError as error:
        raise DataError(f"{file.name}: {error}") from None


def parts(
    file: File,
    columns: Sequence[str] | None,
    *,
    retries: int = 0,
    cancelled: threading.Event | None = None,
) -> list[Part]:
    """The parts that together hold each row once. A file without rows may have none."""
    retry = Retry(retries, cancelled or threading.Event())
    return list(retry.again(file.name, lambda: _parts(file, columns, retry)))


def _parts(file: File, columns: Sequence[str] | None, retry: Retry) -> list[Part]:
    whole = [Part(file, file.size, file.rows, first_row=0)]
    if not file.seekable:
        return whole
    with opened(file, retry) as content:
        list_parts = _FORMATS[format_of(content)][0]
        return whole if content.codec else list_parts(content, columns)


def read_part(
    part: Part,
    columns: Sequence[str] | None,
    *,
    retries: int = 0,
    cancelled: threading.Event | None = None,
) -> Iterator[pa.RecordBatch]:
    """The rows of a part, in bounded memory. Setting `cancelled` ends remote reads with OSError."""
    retry = Retry(retries, cancelled or threading.Event())
    return retry.again(part.file.name, lambda: _read_part(part, columns, retry))


def _read_part(part: Part, columns: Sequence[str] | None, retry: Retry) -> Iterator[pa.RecordBatch]:
    rows = 0
    names: dict[str, None] = {}
    with opened(part.file, retry) as content:
        _, batches = _FORMATS[part.format or format_of(content)][1](content, columns, part.span)
        for batch in filter(len, batches):
            rows += len(batch)
            names.update(dict.fromkeys(batch.schema.names))
            yield _with_columns(batch, list(names))
    require_rows(part.file, part.rows, rows)


def schema_of(file: File, *, retries: int = 0) -> pa.Schema:
    """For display. Of JSON it is a guess from the first rows, with null for an unknown type."""
    with opened(file, Retry(retries)) as content:
        format = format_of(content)
        if format in ("json lines", "json"):
            return _json.guess_schema(content)
        return _FORMATS[format][1](content, None, None)[0]


def is_mapped(part: Part, batch: pa.RecordBatch) -> bool:
    """Whether a batch of `part` takes no memory of its own."""
    is_arrow = part.format in ("arrow file", "arrow stream")
    return is_arrow and part.file.is_local and _arrow.is_mapped(batch)


def with_same_columns(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """The batches of one file, each with the columns of all."""
    names = list(dict.fromkeys(name for batch in batches for name in batch.schema.names))
    return [_with_columns(batch, names) for batch in batches]


def _with_columns(batch: pa.RecordBatch, names: list[str]) -> pa.RecordBatch:
    """A key that a block of JSON rows lacks is null there."""
    present = batch.schema.names
    if present == names:
        return batch
    arrays = [batch[name] if name in present else pa.nulls(len(batch)) for name in names]
    return pa.RecordBatch.from_arrays(arrays, names)

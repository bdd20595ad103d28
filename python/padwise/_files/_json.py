"""JSON Lines, and JSON that holds an array of rows."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, pairwise

import pyarrow as pa

from padwise._errors import DataError
from padwise._files import _json_rows, _json_text
from padwise._files._content import Content
from padwise._files._file import Part, part_size, require_columns
from padwise._files._json_ids import keeping_integers
from padwise._files._json_text import BLOCK_BYTES, BadLine, Row
from padwise._files._sniff import format_of

_SMALLEST_PART = 2**16
_BLOCKS_TO_FIND_A_COLUMN = 64
_BYTES_WORTH_COUNTING = 2**30


def parts(content: Content, columns: Sequence[str] | None) -> list[Part]:
    file = content.file
    step = max(part_size(file), _SMALLEST_PART)
    if file.size <= step or format_of(content) == "json" or not _json_text.is_utf8(content):
        return [Part(file, file.size, first_row=0)]
    _require_keys(content, columns)
    count = -(-file.size // step)
    spans = [range(*ends) for ends in pairwise(file.size * at // count for at in range(count + 1))]
    return [
        Part(file, len(span), None, None if span.start else 0, "json lines", span) for span in spans
    ]


def read(
    content: Content, columns: Sequence[str] | None, span: range | None
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """The schema is only what is known before any row: each batch has its own."""
    if span is None:
        _require_keys(content, columns)
    schema = pa.schema([(name, pa.null()) for name in columns or ()])
    return schema, _batches(content, columns, span)


def guess_schema(content: Content) -> pa.Schema:
    with _naming_lines(content, 0):
        return _json_rows.guess_schema([row for rows in _first_blocks(content, 1) for row in rows])


def _batches(
    content: Content, columns: Sequence[str] | None, span: range | None
) -> Iterator[pa.RecordBatch]:
    text = _json_text.chunks(content) if span is None else _json_text.chunks_within(content, span)
    if span is None and format_of(content) == "json":
        batches = (_json_rows.from_rows(rows, columns) for rows in _json_text.parse_document(text))
    else:
        batches = (_json_rows.from_lines(*block, columns) for block in _json_text.blocks(text))
    with _naming_lines(content, span.start if span else 0):
        yield from keeping_integers(filter(len, batches))


def _require_keys(content: Content, columns: Sequence[str] | None) -> None:
    """A key that some rows lack is null there. One that never appears is a mistake."""
    if columns is None:
        return
    keys: dict[str, None] = {}
    with _naming_lines(content, 0):
        for _, row in chain.from_iterable(_first_blocks(content, _BLOCKS_TO_FIND_A_COLUMN)):
            keys.update(dict.fromkeys(row))
            if all(name in keys for name in columns):
                return
    if keys:
        require_columns(content.file, columns, list(keys))


def _first_blocks(content: Content, count: int) -> Iterator[Iterable[Row]]:
    text = _json_text.chunks(content)
    if format_of(content) == "json":
        return islice(_json_text.parse_document(text), count)
    blocks = (block for block in _json_text.blocks(text) if any(map(bytes.strip, block[1])))
    return (_json_text.parse_lines(*block) for block in islice(blocks, count))


@contextmanager
def _naming_lines(content: Content, start: int) -> Iterator[None]:
    try:
        yield
    except BadLine as bad:
        line, row = bad.place
        if row is not None:
            where = f"row {row}, line {line}"
        elif start > _BYTES_WORTH_COUNTING:
            where = f"line {line} of those from byte {start}"
        else:
            where = f"line {line + _lines_starting_before(content, start)}"
        raise DataError(f"{content.file.name}, {where}: {bad.problem}") from None


def _lines_starting_before(content: Content, start: int) -> int:
    if start == 0:
        return 0
    stream = content.stored()
    sizes = (min(BLOCK_BYTES, start - 1 - at) for at in range(0, start - 1, BLOCK_BYTES))
    return 1 + sum(stream.read(size).count(b"\n") for size in sizes)

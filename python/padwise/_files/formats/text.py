"""Plain text, one row a line."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from padwise._files import filenames
from padwise._files.file import Part, require_in_file
from padwise._files.formats.format import ColumnChoice, Format, RecordBatches, SchemaAndBatches
from padwise._files.formats.lines import (
    BLOCK_BYTES,
    MAX_LINE_BYTES,
    TOO_LONG,
    BadLine,
    Line,
    byte_ranges,
    chunks_within,
    decoded,
    naming_lines,
    stored_chunks,
)
from padwise._files.storage.content import Content
from padwise._schema.names import TEXT

_SMALLEST_PART = 2**20
_SCHEMA = pa.schema([(TEXT, pa.string())])


class PlainText(Format):
    name = "text"
    goes_by_name = True

    def recognizes(self, content: Content) -> bool:
        return filenames.text_extension(content.file.name, content.file.url) == "txt"

    def parts(self, content: Content, columns: ColumnChoice) -> list[Part]:
        require_in_file(content.file, columns, _SCHEMA.names)
        return byte_ranges(content.file, self.name, _SMALLEST_PART)

    def read(self, content: Content, columns: ColumnChoice, span: range | None) -> SchemaAndBatches:
        require_in_file(content.file, columns, _SCHEMA.names)
        return _SCHEMA, _batches(content, span)


def _batches(content: Content, span: range | None) -> RecordBatches:
    chunks = chunks_within(content, span) if span else stored_chunks(content)
    start, line = span.start if span else 0, 1
    with naming_lines(content, start):
        for block in _whole_lines(chunks):
            if len(block) > MAX_LINE_BYTES + BLOCK_BYTES:
                raise BadLine(Line(line), TOO_LONG)
            text = decoded(block, line, "utf-8-sig" if line == 1 and not start else "utf-8")
            if not text:
                continue
            lines = pc.split_pattern(pa.array([text.removesuffix("\n")]), "\n").values
            line += len(lines)
            yield pa.record_batch([lines], schema=_SCHEMA)


def _whole_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yields blocks that end at a line break.

    A line over the limit is cut short, so that the caller can refuse it. Loader states count the
    rows of these blocks, so where they end is part of that format.
    """
    pending = bytearray()
    for chunk in chunks:
        # A carriage return at the very end of a chunk may be the first half of a CRLF.
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r", 0, -1)) + 1
        if end or len(pending) > MAX_LINE_BYTES + BLOCK_BYTES:
            yield b"".join((pending, chunk[:end]))
            pending.clear()
        pending += chunk[end:]
    yield bytes(pending)

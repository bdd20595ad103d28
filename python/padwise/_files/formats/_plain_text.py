"""Plain text, one row a line."""

import codecs
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from padwise._files import _names
from padwise._files._file import Part, require_columns
from padwise._files.formats import _lines
from padwise._files.formats._format import Batches, Columns, Format, Rows
from padwise._files.formats._lines import BadLine, Line
from padwise._files.storage._content import Content
from padwise._schema import _columns

_SMALLEST_PART = 2**20
_SCHEMA = pa.schema([(_columns.TEXT, pa.string())])


class PlainText(Format):
    name = "text"
    goes_by_name = True

    def recognizes(self, content: Content) -> bool:
        return _names.text_extension(content.file.name, content.file.url) == "txt"

    def parts(self, content: Content, columns: Columns) -> list[Part]:
        require_columns(content.file, columns, _SCHEMA.names)
        return _lines.byte_ranges(content.file, self.name, _SMALLEST_PART)

    def read(self, content: Content, columns: Columns, span: range | None) -> Rows:
        require_columns(content.file, columns, _SCHEMA.names)
        return _SCHEMA, _batches(content, span)


def _batches(content: Content, span: range | None) -> Batches:
    chunks = _lines.chunks_within(content, span) if span else _lines.stored_chunks(content)
    start, line = span.start if span else 0, 1
    with _lines.naming_lines(content, start):
        for block in _whole_lines(chunks):
            if line == 1 and not start:
                block = block.removeprefix(codecs.BOM_UTF8)
            if not block:
                continue
            if b"\r" in block:
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if len(block) > _lines.MAX_LINE_BYTES + _lines.BLOCK_BYTES:
                raise BadLine(Line(line), _lines.TOO_LONG)
            _lines.require_utf8(block, line)
            text = pa.array([block.removesuffix(b"\n")], pa.binary()).view(pa.string())
            lines = pc.split_pattern(text, "\n").values
            line += len(lines)
            yield pa.record_batch([lines], schema=_SCHEMA)


def _whole_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Or the start of a line that is too long."""
    pending = bytearray()
    for chunk in chunks:
        # A carriage return at the very end may be half of a line break.
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r", 0, -1)) + 1
        if end or len(pending) > _lines.MAX_LINE_BYTES + _lines.BLOCK_BYTES:
            yield b"".join((pending, chunk[:end]))
            pending.clear()
        pending += chunk[end:]
    yield bytes(pending)

"""Plain text, one row a line."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from padwise._files import filenames
from padwise._files.file import File, Part, require_in_file
from padwise._files.formats.format import ColumnChoice, Format, RecordBatches, SchemaAndBatches
from padwise._files.formats.lines import (
    byte_ranges,
    chunks_within,
    decoded,
    limiting_lines,
    naming_lines,
    stored_chunks,
)
from padwise._files.storage.content import Content
from padwise._schema.names import TEXT
from padwise._schema.notes import Note, with_notes

_SMALLEST_PART = 2**20
_SCHEMA = pa.schema([(TEXT, pa.string())])


class PlainText(Format):
    name = "text"
    goes_by_name = True

    def recognizes(self, content: Content) -> bool:
        return _is_named_as_text(content.file)

    def parts(self, content: Content, columns: ColumnChoice) -> list[Part]:
        require_in_file(content.file, columns, _SCHEMA.names)
        return byte_ranges(content.file, self.name, _SMALLEST_PART)

    def read(self, content: Content, columns: ColumnChoice, span: range | None) -> SchemaAndBatches:
        require_in_file(content.file, columns, _SCHEMA.names)
        schema = with_notes(_SCHEMA, notes_of(content.file))
        return schema, _batches(content, span, schema)


def notes_of(file: File) -> dict[str, Note]:
    """Returns a note that the rows lack their line breaks, if `file` is read as such lines."""
    is_lost = _is_named_as_text(file) and not file.options.keep_linebreaks
    return {TEXT: Note(lost_line_breaks=True)} if is_lost else {}


def _is_named_as_text(file: File) -> bool:
    return filenames.text_extension(file.name, file.url) == "txt"


def _batches(content: Content, span: range | None, schema: pa.Schema) -> RecordBatches:
    chunks = chunks_within(content, span) if span else stored_chunks(content)
    start, line = span.start if span else 0, 1
    chunks = limiting_lines(chunks, lambda: line)
    with naming_lines(content, start):
        for block in _whole_lines(chunks):
            text = decoded(block, line, "utf-8-sig" if line == 1 and not start else "utf-8")
            if not text:
                continue
            lines = pc.split_pattern(pa.array([text.removesuffix("\n")]), "\n").values
            if content.file.options.keep_linebreaks:
                ended = len(lines) - (not text.endswith("\n"))
                with_breaks = pc.binary_join_element_wise(lines[:ended], "", "\n")
                lines = pa.concat_arrays([with_breaks, lines[ended:]])
            line += len(lines)
            yield pa.record_batch([lines], schema=schema)


def _whole_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yields blocks that end at a line break.

    Loader states count the rows of these blocks, so where they end is part of that format.
    """
    pending = bytearray()
    for chunk in chunks:
        # A carriage return at the very end of a chunk may be the first half of a CRLF.
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r", 0, -1)) + 1
        if end:
            yield b"".join((pending, chunk[:end]))
            pending.clear()
        pending += chunk[end:]
    yield bytes(pending)

"""Plain text, with a row for each line, paragraph or file."""

import codecs
from collections.abc import Iterator

import pyarrow as pa

from padwise._files.file import File, Part, require_in_file
from padwise._files.formats.format import ColumnChoice, Format, RecordBatches, SchemaAndBatches
from padwise._files.formats.lines import (
    MAX_LINE_BYTES,
    BadLine,
    Line,
    byte_ranges,
    chunks_of,
    chunks_within,
    decoded_lines,
    limiting_lines,
    naming_lines,
)
from padwise._files.options import read_option
from padwise._files.storage.content import Content
from padwise._schema.names import TEXT
from padwise._schema.notes import Note, with_notes

_SMALLEST_PART = 2**20
_SCHEMA = pa.schema([(TEXT, pa.string())])

#: Blocks of whole lines, each as the number of its first line and its text.
Texts = Iterator[tuple[int, str]]


class PlainText(Format):
    name = "text"
    goes_by_name = True

    def recognizes(self, content: Content) -> bool:
        return content.file.named_format == self.name

    def parts(self, content: Content, columns: ColumnChoice) -> list[Part]:
        file = content.file
        require_in_file(file, columns, _SCHEMA.names)
        if file.options.encoding or file.options.sample_by not in (None, "line"):
            return [Part.whole(file)]
        return byte_ranges(file, self.name, _SMALLEST_PART)

    def read(self, content: Content, columns: ColumnChoice, span: range | None) -> SchemaAndBatches:
        file, options = content.file, content.file.options
        require_in_file(file, columns, _SCHEMA.names)
        schema = with_notes(_SCHEMA, notes_of(file))

        def batches() -> RecordBatches:
            with naming_lines(content, span.start if span else 0):
                if options.sample_by == "document":
                    rows = _document(_texts(content))
                elif options.sample_by == "paragraph":
                    rows = _paragraphs(_texts(content))
                else:
                    rows = (lines for _, lines in _lines(content, span, options.keep_linebreaks))
                yield from (pa.record_batch([own], schema=schema) for own in rows if len(own))

        return schema, batches()


def notes_of(file: File) -> dict[str, Note]:
    """Returns a note for the text column if reading `file` drops the breaks between its rows."""
    options = file.options
    is_kept = {"document": True, "paragraph": False}.get(
        options.sample_by or "line", options.keep_linebreaks
    )
    is_lost = file.named_format == PlainText.name and not is_kept
    return {TEXT: Note(lost_line_breaks=True)} if is_lost else {}


def _lines(
    content: Content, span: range | None, keep_breaks: bool
) -> Iterator[tuple[int, pa.Array]]:
    """Yields the number of each block's first line, and the block's lines."""
    chunks = chunks_within(content, span) if span else chunks_of(content.text())
    start, line = span.start if span else 0, 1
    chunks = limiting_lines(chunks, lambda: line)
    for block in _whole_lines(chunks):
        if line == 1 and not start:
            block = block.removeprefix(codecs.BOM_UTF8)
        yield line, (lines := decoded_lines(block, line, keep_breaks))
        line += len(lines)


def _texts(content: Content) -> Texts:
    blocks = _lines(content, None, keep_breaks=True)
    return ((line, "".join(lines.to_pylist())) for line, lines in blocks if len(lines))


def _paragraphs(texts: Texts) -> Iterator[pa.Array]:
    """Yields the paragraphs, which end at two line breaks in a row, as they do in `datasets`."""
    pending = ""
    for line, text in texts:
        *ended, pending = (pending + text).split("\n\n")
        for paragraph in (*ended[:1], pending):
            _require_short(len(paragraph.encode()), line, "paragraph")
        yield pa.array(filter(None, ended), pa.string())
    yield pa.array([pending] if pending else [], pa.string())


def _document(texts: Texts) -> Iterator[pa.Array]:
    pieces, size = [], 0
    for line, text in texts:
        pieces.append(text)
        _require_short(size := size + len(text.encode()), line, "document")
    yield pa.array(["".join(pieces)], pa.string())


def _require_short(size: int, line: int, kind: str) -> None:
    if size > MAX_LINE_BYTES:
        raise BadLine(
            Line(line),
            f"is near a {kind} that is longer than {MAX_LINE_BYTES >> 20} MiB; split it, or pass "
            + read_option(sample_by="line"),
        )


def _whole_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yields blocks that end at a line break.

    Loader states count the rows of these blocks, so where they end is part of that format.
    """
    pending = bytearray()
    for chunk in chunks:
        # A carriage return at the very end of a chunk may be the first half of a CRLF.
        end = chunk.rfind(b"\n") + 1
        end = max(end, chunk.rfind(b"\r", end, -1) + 1)
        if end:
            yield b"".join((pending, memoryview(chunk)[:end]))
            pending.clear()
        pending += chunk[end:]
    yield bytes(pending)

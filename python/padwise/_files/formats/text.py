"""Plain text, with a row for each line, paragraph or file."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from padwise._files.file import File, Part, require_in_file
from padwise._files.formats.format import ColumnChoice, Format, RecordBatches, SchemaAndBatches
from padwise._files.formats.lines import (
    MAX_LINE_BYTES,
    BadLine,
    Line,
    byte_ranges,
    chunks_of,
    chunks_within,
    decoded,
    limiting_lines,
    naming_lines,
)
from padwise._files.options import read_option
from padwise._files.storage.content import Content
from padwise._schema.names import TEXT
from padwise._schema.notes import Note, with_notes

_SMALLEST_PART = 2**20
_SCHEMA = pa.schema([(TEXT, pa.string())])

#: Blocks of whole lines, each after the number of its first line.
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
                texts = _texts(content, span)
                if options.sample_by == "document":
                    rows = _document(texts)
                elif options.sample_by == "paragraph":
                    rows = _paragraphs(texts)
                else:
                    rows = (_lines(text, options.keep_linebreaks) for _, text in texts)
                yield from (pa.record_batch([own], schema=schema) for own in rows if len(own))

        return schema, batches()


def notes_of(file: File) -> dict[str, Note]:
    """Returns a note that the rows lack the breaks between them, if `file` is read so."""
    options = file.options
    is_kept = {"document": True, "paragraph": False}.get(
        options.sample_by or "line", options.keep_linebreaks
    )
    is_lost = file.named_format == PlainText.name and not is_kept
    return {TEXT: Note(lost_line_breaks=True)} if is_lost else {}


def _texts(content: Content, span: range | None) -> Texts:
    chunks = chunks_within(content, span) if span else chunks_of(content.text())
    start, line = span.start if span else 0, 1
    chunks = limiting_lines(chunks, lambda: line)
    for block in _whole_lines(chunks):
        if text := decoded(block, line, "utf-8-sig" if line == 1 and not start else "utf-8"):
            yield line, text
            line += text.count("\n")


def _lines(text: str, keep_linebreaks: bool) -> pa.Array:
    lines = pc.split_pattern(pa.array([text.removesuffix("\n")]), "\n").values
    if not keep_linebreaks:
        return lines
    ended = len(lines) - (not text.endswith("\n"))
    return pa.concat_arrays([pc.binary_join_element_wise(lines[:ended], "", "\n"), lines[ended:]])


def _paragraphs(texts: Texts) -> Iterator[pa.Array]:
    """Yields what lies between each two line breaks in a row, as `datasets` does."""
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
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r", 0, -1)) + 1
        if end:
            yield b"".join((pending, chunk[:end]))
            pending.clear()
        pending += chunk[end:]
    yield bytes(pending)

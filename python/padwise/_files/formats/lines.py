"""What the line-based formats share: byte ranges, size limits, and errors that name a line."""

import codecs
import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa

from padwise import _native
from padwise._errors import DataError
from padwise._files import filenames
from padwise._files.file import File, Part, part_size
from padwise._files.options import read_option
from padwise._files.storage.content import Content

BLOCK_BYTES = 2**20
#: The limit on a line or a row as UTF-8, without its line break.
MAX_LINE_BYTES = 128 * 2**20
TOO_LONG = f"is longer than {MAX_LINE_BYTES >> 20} MiB; write one row a line, and split long ones"

_BYTES_WORTH_COUNTING = 2**30


class Line(NamedTuple):
    """The position of a row in a file, for an error message."""

    #: The line number, counted from 1 at the point where the reading began.
    number: int
    #: The index of the row in a JSON document, counted from 0. A whole array may be on one line, so
    #: the line number is not enough there.
    row: int | None = None


class BadLine(Exception):
    """A problem in one line. `naming_lines` turns it into a DataError that names the file."""

    def __init__(self, line: Line, problem: str) -> None:
        self.line = line
        self.problem = problem


def byte_ranges(file: File, format: str, smallest: int) -> list[Part]:
    """Cuts a file into parts of about equal size in bytes, without regard to line breaks."""
    step = max(part_size(file), smallest)
    if file.size <= step:
        return [Part(file, file.size, first_row=0)]
    count = -(-file.size // step)
    ends = (file.size * at // count for at in range(count + 1))
    return [
        Part(file, stop - start, None, None if start else 0, format, range(start, stop))
        for start, stop in pairwise(ends)
    ]


def chunks_of(stream: pa.NativeFile) -> Iterator[bytes]:
    return iter(lambda: stream.read(BLOCK_BYTES), b"")


def chunks_within(content: Content, span: range) -> Iterator[bytes]:
    """Yields, in chunks, the bytes of the lines that start within `span`.

    The last line is read to its end, even beyond the span. Adjacent spans thus get every line
    exactly once.
    """
    stream = content.stored()
    position = max(span.start - 1, 0)
    stream.seek(position)
    skipping = span.start > 0
    overrun = 2**14
    later = range(span.stop - 1, content.file.size)
    content.expect([range(position, span.stop + 2 * overrun)], [later])
    while not (skipping and position >= span.stop):
        wanted = span.stop - position
        if wanted <= 0:
            overrun *= 2
        chunk = stream.read(min(max(wanted, 0) + overrun, BLOCK_BYTES))
        if not chunk:
            return
        position += len(chunk)
        end = chunk.find(b"\n", max(wanted - 1, 0)) + 1
        if end:
            chunk = chunk[:end]
        if skipping:
            _, newline, chunk = chunk.partition(b"\n")
            skipping = not newline
        yield chunk
        if end:
            return


def limiting_lines(chunks: Iterator[bytes], line: Callable[[], int]) -> Iterator[bytes]:
    """Yields the chunks, or raises BadLine at the first one that takes a line over the limit.

    `line` returns the number of the line that the caller has reached.
    """
    length = 0
    for number, chunk in enumerate(chunks):
        if number == 0 and chunk.startswith(codecs.BOM_UTF8):
            length -= len(codecs.BOM_UTF8)
        room = MAX_LINE_BYTES - length
        if len(chunk) > room and not (b"\n" in (start := chunk[: room + 1]) or b"\r" in start):
            raise BadLine(Line(line()), TOO_LONG)
        end = chunk.rfind(b"\n") + 1
        end = max(end, chunk.rfind(b"\r", end) + 1)
        length = len(chunk) - end if end else length + len(chunk)
        yield chunk


def split_lines(block: bytes, keep_breaks: bool) -> pa.Array:
    """Returns the lines of a block as bytes, without the GIL. A break that is kept becomes LF."""
    offsets, values = _native.split_lines(block, keep_breaks)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)


def decoded_lines(block: bytes, first_line: int, keep_breaks: bool) -> pa.Array:
    """Returns the lines of a block as Arrow strings, or raises BadLine if it is not UTF-8."""
    _refuse_utf16(block, first_line)
    try:
        return split_lines(block, keep_breaks).cast(pa.string())
    except pa.ArrowInvalid:
        decoded(block, first_line)  # Its error names the line.
        raise


def decoded(block: bytes, first_line: int) -> str:
    """Returns the text of a block, in which every kind of line break has become a line feed."""
    _refuse_utf16(block, first_line)
    try:
        return io.TextIOWrapper(io.BytesIO(block), "utf-8").read()
    except UnicodeDecodeError as error:
        line = first_line + len((error.object[: error.start] + b"?").splitlines()) - 1
        raise _not_utf8(line, block) from None


def _refuse_utf16(block: bytes, first_line: int) -> None:
    """Raises BadLine for UTF-16, which without a byte-order mark would pass as UTF-8 with zeros."""
    if first_line == 1 and block[:4].count(0) > 1:
        raise _not_utf8(1, block)


def _not_utf8(line: int, block: bytes) -> BadLine:
    # The example is UTF-16 or UTF-32 if the bytes show that, and else that of Western Windows.
    shown = json.detect_encoding(block)
    example = read_option(encoding="cp1252" if shown.startswith("utf-8") else shown)
    return BadLine(Line(line), f"is not UTF-8 text; give the file's encoding, such as {example}")


@contextmanager
def naming_lines(content: Content, start: int) -> Iterator[None]:
    """Turns a BadLine into a DataError that names the file and the line.

    `start` is the byte at which the reading began. The lines before it are counted and added to the
    line number, unless that would mean reading too much.
    """
    try:
        yield
    except BadLine as bad:
        line, row = bad.line
        if row is not None:
            where = f"row {row}, line {line}"
        elif start > _BYTES_WORTH_COUNTING:
            where = f"line {line} of those from byte {start}"
        else:
            where = f"line {line + _lines_starting_before(content, start)}"
        raise DataError(f"{content.file.name}, {where}: {bad.problem}{_or_text(content)}") from None


def _or_text(content: Content) -> str:
    """Returns a remedy if the file was taken for JSON by its first bytes alone, or else ""."""
    if content.file.named_format or filenames.is_data(os.path.basename(content.file.name)):
        return ""
    return f". If the file is plain text, pass {read_option(format='text')}"


def _lines_starting_before(content: Content, start: int) -> int:
    if start == 0:
        return 0
    stream = content.stored()
    sizes = (min(BLOCK_BYTES, start - 1 - at) for at in range(0, start - 1, BLOCK_BYTES))
    return 1 + sum(stream.read(size).count(b"\n") for size in sizes)

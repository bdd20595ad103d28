"""Cuts a CSV file into its header and blocks of whole records.

After a quote that is never closed, pyarrow alone would read all other rows as one long text.
"""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from padwise._files.formats.csv_header import require_header, separator_and_rows
from padwise._files.formats.lines import (
    BLOCK_BYTES,
    MAX_LINE_BYTES,
    TOO_LONG,
    BadLine,
    Line,
    decoded,
)
from padwise._files.options import read_option
from padwise._files.storage.content import Content

_SAMPLE_BYTES = 2**16
#: A line that may precede the header: a blank row, or the one that tells Excel the separator.
_PREAMBLE = r'(?i)(?:"?sep=(?P<separator>[\t !#-~])"?|""(?:[\t,;|]"")+)?[ \t,;|%s]*[\r\n]*'
_BOM = codecs.BOM_UTF8.decode("latin-1")


class BadQuote(BadLine):
    """A quote is not closed, or text follows a closing quote.

    `is_last` says that the unclosed quote is in the last line, so the file may be cut off.
    """

    def __init__(self, line: int, is_last: bool, or_else: str = "") -> None:
        problem = (
            'has a quote that is not closed, or text after one; within quotes, write " as "", or '
            f"if quotes are plain text in this file, pass {read_option(quoting=False)}"
        )
        super().__init__(Line(line), f"{problem}{'. Or is it cut off?' if is_last else or_else}")
        self.is_last = is_last


@dataclass(frozen=True)
class CsvShape:
    """What it takes to parse the records of a CSV file, as its first lines show."""

    separator: str
    names: list[str]
    #: The number of the header's line, or None if the user gave the names.
    header_line: int | None
    #: The offset in bytes of the first row of data, and the number of its line.
    start: int
    first_line: int
    has_quotes: bool


class _Head(NamedTuple):
    """The start of a table, after the lines that are skipped."""

    start: int
    line: int
    #: The separator that a `sep=` line gives, if there is one.
    declared: str
    #: The whole first line, and a sample of what follows it.
    text: bytes


def shape_of(content: Content) -> CsvShape:
    options, head = content.file.options, _head(content)
    sample, has_quotes = head.text.decode(errors="replace"), options.quoting is not False
    separator, rows = separator_and_rows(content.file, sample, head.declared, head.line)
    if not rows:
        names = list(options.column_names or ())
        return CsvShape(separator, names, None, head.start, head.line, has_quotes)
    header = re.match(_record(separator, has_quotes), head.text + b"\n")
    if header is None:
        too_long = f". Or a name has line breaks and over {_SAMPLE_BYTES >> 10} KiB; shorten it"
        raise BadQuote(head.line, False, too_long if len(head.text) > _SAMPLE_BYTES else "")
    decoded(header[0], head.line)
    require_header(content.file, rows)
    start, line = head.start + header.end(), head.line + count_lines(header[0])
    return CsvShape(separator, rows[0].cells, head.line, start, line, has_quotes)


def _head(content: Content) -> _Head:
    options = content.file.options
    preamble = re.compile(_PREAMBLE % re.escape(options.delimiter or ""))
    # In Latin-1 each character is one byte, so lengths are offsets.
    reader = io.TextIOWrapper(content.text(), "latin-1", newline="")
    start, declared, number = 0, "", 0
    limit = MAX_LINE_BYTES + len(_BOM) + len("\r\n")
    for number, stored in enumerate(iter(lambda: reader.readline(limit), ""), 1):
        line = stored.removeprefix(_BOM) if number == 1 else stored
        if len(line.rstrip("\r\n")) > MAX_LINE_BYTES:
            raise BadLine(Line(number), TOO_LONG)
        if blank := preamble.fullmatch(line):
            declared = blank["separator"] or declared
        elif number > (options.skip_rows or 0):
            # Other bad bytes are found when their rows are read.
            decoded(line.encode("latin-1"), number)
            text = (line + reader.read(_SAMPLE_BYTES)).encode("latin-1")
            return _Head(start + len(stored) - len(line), number, declared, text)
        start += len(stored)
    if options.skip_rows and number and not options.column_names:
        raise BadLine(Line(number), f"is the last, so skip_rows={options.skip_rows} is too many")
    return _Head(start, number + 1, declared, b"")


def _record(separator: str, has_quotes: bool) -> bytes:
    """Returns a regular expression that matches one record with its line break."""
    return rb"%b(?:\r\n|\n|\r(?!\Z))" % _fields(separator, has_quotes)


def _fields(separator: str, has_quotes: bool) -> bytes:
    """Returns a regular expression that matches one record without its line break."""
    if not has_quotes:
        return rb"[^\r\n]*+"
    between = re.escape(separator.encode())
    field = rb'(?>"[^"]*+%b"|(?!")[^%b\r\n]*+)' % (_repeated(rb'""[^"]*+'), between)
    return field + _repeated(between + field)


def _repeated(pattern: bytes) -> bytes:
    """Returns a regular expression that repeats `pattern`, and takes no memory for each repeat.

    Without the branch that never matches, Python before 3.11.5 would keep half of a failed repeat.
    """
    return rb"(?:%b|(?!))*+" % pattern


def blocks(content: Content, shape: CsvShape) -> Iterator[tuple[int, bytes]]:
    """Yields the records below the header, about a MiB at a time, with the first line's number."""
    records = re.compile(_repeated(_record(shape.separator, shape.has_quotes)))
    stream, line, pending = content.text(), shape.first_line, b""
    for at in range(0, shape.start, BLOCK_BYTES):
        stream.read(min(BLOCK_BYTES, shape.start - at))
    while (chunk := _read_on(stream.read, pending, shape, line)) or pending:
        text = pending + (chunk or b"\n")
        found = records.match(text)
        assert found
        block, pending = text[: found.end()], text[found.end() :]
        if block:
            decoded(block, line)
            yield line, block
            line += count_lines(block)
        if pending and not chunk:
            is_unclosed = bool(records.fullmatch(pending + b'"\n'))
            raise BadQuote(line, is_last=is_unclosed and pending.count(b"\n") == 1)


def _read_on(read: Callable[[int], bytes], pending: bytes, shape: CsvShape, line: int) -> bytes:
    """Returns the chunk that follows the unfinished record `pending`, unless that is too long.

    Doubling the size of each chunk keeps the repeated matching of a long record linear.
    """
    size, room = max(BLOCK_BYTES, len(pending)), MAX_LINE_BYTES + 1 - len(pending)
    chunk = read(min(size, room))
    if len(chunk) < room:
        return chunk
    text = pending + chunk
    if re.match(rb"%b[\r\n]" % _fields(shape.separator, shape.has_quotes), text):
        return chunk + read(size - room)
    if count_lines(text):
        raise BadQuote(line, False, f". Or the row {TOO_LONG}")
    raise BadLine(Line(line), TOO_LONG)


def count_lines(text: bytes) -> int:
    return text.count(b"\n") or text.count(b"\r")

"""Cuts a CSV file into its header and blocks of whole records.

After a quote that is never closed, pyarrow alone would read all other rows as one long text.
"""

import codecs
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from padwise._files.formats.csv_header import separator_and_names
from padwise._files.formats.lines import (
    BLOCK_BYTES,
    MAX_LINE_BYTES,
    TOO_LONG,
    BadLine,
    Line,
    decoded,
)
from padwise._files.storage.content import Content

_SAMPLE_BYTES = 2**16
#: What may precede the header: blank rows, and the `sep=` line that tells Excel the separator.
_PREAMBLE = re.compile(
    rb'(?:(?:"?sep=(?P<separator>[\t !#-~])"?)?[ \t,;|]*(?:\r\n|\n|\r))*', re.IGNORECASE
)


class BadQuote(BadLine):
    """A quote is not closed, or text follows a closing quote.

    `is_last` says that the unclosed quote is in the last line, so the file may be cut off.
    """

    def __init__(self, line: int, is_last: bool, or_else: str = "") -> None:
        problem = 'has a quote that is not closed, or text after one; within quotes, write " as ""'
        super().__init__(Line(line), f"{problem}{', or is it cut off?' if is_last else or_else}")
        self.is_last = is_last


@dataclass(frozen=True)
class CsvShape:
    """What it takes to parse the records of a CSV file, as its first lines show."""

    separator: str
    names: list[str]
    header_line: int
    #: The offset in bytes of the first row below the header.
    start: int
    has_quotes: bool = True


def shape_of(content: Content) -> CsvShape:
    head = content.stream().read(_SAMPLE_BYTES)
    # Only the header must be valid UTF-8 here. Other bad bytes are found when their rows are read.
    decoded(head.partition(b"\n")[0].partition(b"\r")[0], 1)
    preamble = _PREAMBLE.match(head, len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8))
    assert preamble
    line, head = 1 + count_lines(preamble[0]), head[preamble.end() :]
    declared = (preamble["separator"] or b"").decode()
    separator, names = separator_and_names(head.decode(errors="replace"), declared, line)
    header = re.match(_record(separator), head + b"\n" * (len(head) < _SAMPLE_BYTES // 2))
    if header is None:
        too_wide = f". Or the header is longer than {_SAMPLE_BYTES >> 10} KiB; save it as Parquet"
        raise BadQuote(line, False, too_wide if len(head) >= _SAMPLE_BYTES // 2 else "")
    decoded(header[0], line)
    return CsvShape(separator, names, line, preamble.end() + header.end())


def _record(separator: str, has_quotes: bool = True) -> bytes:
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


def blocks(content: Content, layout: CsvShape) -> Iterator[tuple[int, bytes]]:
    """Yields the records below the header, about a MiB at a time, with the first line's number."""
    records = re.compile(_repeated(_record(layout.separator, layout.has_quotes)))
    stream = content.stream()
    line, pending = 1 + count_lines(stream.read(layout.start)), b""
    while (chunk := _read_on(stream.read, pending, layout, line)) or pending:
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


def _read_on(read: Callable[[int], bytes], pending: bytes, layout: CsvShape, line: int) -> bytes:
    """Returns the chunk that follows the unfinished record `pending`, unless that is too long.

    Doubling the size of each chunk keeps the repeated matching of a long record linear.
    """
    size, room = max(BLOCK_BYTES, len(pending)), MAX_LINE_BYTES + 1 - len(pending)
    chunk = read(min(size, room))
    if len(chunk) < room:
        return chunk
    text = pending + chunk
    if re.match(rb"%b[\r\n]" % _fields(layout.separator, layout.has_quotes), text):
        return chunk + read(size - room)
    if count_lines(text):
        raise BadQuote(line, False, f". Or the row {TOO_LONG}")
    raise BadLine(Line(line), TOO_LONG)


def count_lines(text: bytes) -> int:
    return text.count(b"\n") or text.count(b"\r")

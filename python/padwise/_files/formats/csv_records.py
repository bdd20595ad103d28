"""Cuts a CSV file into its header and blocks of whole records.

After a quote that is never closed, pyarrow alone would read all other rows as one long text.
"""

import codecs
import re
from collections.abc import Iterator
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

    def __init__(self, line: int, is_last: bool) -> None:
        problem = 'has a quote that is not closed, or text after one; within quotes, write " as ""'
        super().__init__(Line(line), f"{problem}{', or is it cut off?' if is_last else ''}")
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
        raise BadQuote(line, is_last=False)
    decoded(header[0], line)
    return CsvShape(separator, names, line, preamble.end() + header.end())


def _record(separator: str, has_quotes: bool = True) -> bytes:
    """Returns a regular expression that matches one record with its line break."""
    if not has_quotes:
        return rb"[^\r\n]*+(?:\r\n|\n|\r(?!\Z))"
    between = re.escape(separator.encode())
    field = rb'(?>"[^"]*+(?:""[^"]*+)*"|(?!")[^%b\r\n]*+)' % between
    return rb"%b(?:%b%b)*(?:\r\n|\n|\r(?!\Z))" % (field, between, field)


def blocks(content: Content, layout: CsvShape) -> Iterator[tuple[int, bytes]]:
    """Yields the records below the header, about a MiB at a time, with the first line's number."""
    records = re.compile(rb"(?>%b)*" % _record(layout.separator, layout.has_quotes))
    stream = content.stream()
    line, pending = 1 + count_lines(stream.read(layout.start)), b""
    # Doubling the size of each read keeps the repeated matching of a long record linear.
    while (chunk := stream.read(max(BLOCK_BYTES, len(pending)))) or pending:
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
        if len(pending) > MAX_LINE_BYTES:
            is_one_line = count_lines(pending) == 0
            raise BadLine(Line(line), TOO_LONG) if is_one_line else BadQuote(line, False)


def count_lines(text: bytes) -> int:
    return text.count(b"\n") or text.count(b"\r")

"""Cuts JSON text into rows: lines of JSON Lines, or the objects of one array."""

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from padwise._files.formats.lines import (
    BLOCK_BYTES,
    MAX_LINE_BYTES,
    TOO_LONG,
    BadLine,
    Line,
    chunks_of,
    limiting_lines,
    split_lines,
)
from padwise._files.storage.content import Content

MAX_DEPTH = 32

TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep; flatten it"
_FIRST_LINES = 16
_SPACE = re.compile(r"[ \t\r\n]*")


JsonRow = tuple[Line, dict[str, Any]]


def _encoding(content: Content) -> str:
    """Returns the encoding of a JSON file.

    JSON starts with ASCII, so its zero bytes reveal the encoding even without a byte-order mark.
    """
    return json.detect_encoding(content.head)


def first_text(content: Content) -> str:
    """Returns the start of the file as text, without a byte-order mark or leading white space."""
    return content.head.decode(_encoding(content), "replace").lstrip("\ufeff \t\r\n")


def is_utf8(content: Content) -> bool:
    return _encoding(content).startswith("utf-8")


def chunks(content: Content) -> Iterator[bytes]:
    """Returns the whole text in chunks, converted to UTF-8 if it has another encoding."""
    encoded = chunks_of(content.stream())
    if is_utf8(content):
        return encoded
    text = codecs.iterdecode(encoded, _encoding(content), "surrogatepass")
    return (piece.encode("utf-8", "surrogatepass") for piece in text)


def blocks(text: Iterator[bytes]) -> Iterator[tuple[int, pa.Array]]:
    """Yields about a chunk of whole lines at a time, as the first line's number and the lines."""
    number = 1
    pending = bytearray()
    text = limiting_lines(text, lambda: number)
    for chunk in text:
        end = chunk.rfind(b"\n") + 1
        # A bare carriage return ends a line but no block, so many such lines count as one.
        if len(pending) > MAX_LINE_BYTES + BLOCK_BYTES:
            raise BadLine(Line(number), TOO_LONG)
        if end:
            lines = split_lines(b"".join((pending, memoryview(chunk)[:end])), keep_breaks=True)
            pending.clear()
            yield number, lines
            number += len(lines)
        pending += chunk[end:]
    if pending:
        yield number, split_lines(bytes(pending), keep_breaks=True)


def each_line(lines: pa.Array) -> Iterator[bytes]:
    """Yields the lines without their breaks. The first few come without converting the others."""
    for part in lines[:_FIRST_LINES], lines[_FIRST_LINES:]:
        yield from (line.removesuffix(b"\n") for line in part.to_pylist())


def parse_lines(first: int, lines: pa.Array) -> Iterator[JsonRow]:
    for number, line in enumerate(each_line(lines), first):
        # Concatenated files have byte-order marks in the middle. Bytes that are not UTF-8 are kept
        # as surrogates, because they matter only in a column that is read.
        text = line.decode("utf-8", "surrogateescape").lstrip("\ufeff")
        if text.strip():
            try:
                yield Line(number), _as_row(_DECODER.decode(text))
            except (ValueError, RecursionError) as error:
                raise BadLine(Line(number), _describe(error)) from None


def parse_document(text: Iterator[bytes]) -> Iterator[list[JsonRow]]:
    """Yields blocks of rows from one array or a series of indented objects, in bounded memory."""
    scanner = _Scanner(codecs.iterdecode(text, "utf-8-sig", "surrogateescape"))
    rows: list[JsonRow] = []
    start = 0
    for row in scanner.rows():
        rows.append(row)
        if scanner.consumed - start >= BLOCK_BYTES:
            yield rows
            rows, start = [], scanner.consumed
    if rows:
        yield rows


class _Scanner:
    """Parses the rows of a JSON document one at a time, from text that arrives in pieces."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self.consumed = 0
        self._pieces = pieces
        self._text = ""
        self._at = 0
        self._line = 1
        self._row_numbers = itertools.count()

    def rows(self) -> Iterator[JsonRow]:
        if not self._skip("["):
            while self._peek():
                yield self._row()
            return
        if not self._skip("]"):
            yield self._row()
            while self._skip(","):
                yield self._row()
            if not self._skip("]"):
                raise BadLine(
                    Line(self._line), "lacks a comma or the closing ]; is the file cut off?"
                )
        if self._peek():
            raise BadLine(Line(self._line), "follows the end of the array; write one object a line")

    def _row(self) -> JsonRow:
        self._peek()
        line = Line(self._line, next(self._row_numbers))
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                row = _as_row(value)
                break
            except json.JSONDecodeError as error:
                held = _size(self._text[self._at :])
                if held > MAX_LINE_BYTES:
                    raise BadLine(line, f"starts a row that is not valid or {TOO_LONG}") from None
                within = self._text.count("\n", self._at, error.pos)
                # The row may just be incomplete, so more text is read. Doubling the text each time
                # keeps the repeated parsing linear.
                if not self._extend(min(held, MAX_LINE_BYTES - held)):
                    raise BadLine(Line(line.number + within, line.row), _describe(error)) from None
            except (ValueError, RecursionError) as error:
                raise BadLine(line, _describe(error)) from None
        # A character takes at most four bytes, so most rows need not be measured.
        if 4 * (end - self._at) > MAX_LINE_BYTES < _size(self._text[self._at : end]):
            raise BadLine(line, TOO_LONG)
        self._advance(end)
        return line, row

    def _peek(self) -> str:
        """Skips white space and returns the next character, or an empty string at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._advance(space.end())
            if self._at < len(self._text) or not self._extend(0):
                return self._text[self._at : self._at + 1]

    def _skip(self, character: str) -> bool:
        """Consumes `character` if it comes next, and returns whether it did."""
        found = self._peek() == character
        self._advance(self._at + found)
        return found

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self.consumed += end - self._at
        self._at = end

    def _extend(self, beyond: int) -> bool:
        """Reads more than `beyond` bytes, or all that are left. Returns False if none were."""
        pieces, added = [self._text[self._at :]], 0
        while added <= beyond and (piece := next(self._pieces, "")):
            pieces.append(piece)
            added += _size(piece)
        self._text, self._at = "".join(pieces), 0
        return added > 0


def _size(text: str) -> int:
    """Returns how many bytes of UTF-8 were decoded to give `text`."""
    return len(text if text.isascii() else text.encode("utf-8", "surrogateescape"))


class _NotARow(ValueError):
    pass


def _as_row(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _NotARow('holds a row that is not an object; write {"column": [1, 2, 3]}')
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        # The dict keeps first occurrences in order, so its keys and `pairs` first differ at the
        # first repeated key.
        repeat = next(
            key for (key, _), kept in zip(pairs, [*row, None], strict=False) if key != kept
        )
        raise _NotARow(f"has the key {repeat!r} twice; keep one")
    return row


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)


def _describe(error: Exception) -> str:
    """Returns the problem and its remedy for a parse error, worded to follow a line number."""
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, _NotARow):
        return str(error)
    if not isinstance(error, json.JSONDecodeError):
        return "holds a number with thousands of digits; write it as a string"
    if not error.doc[error.pos :].strip() or error.msg.startswith("Unterminated"):
        return "is cut off; copy or write the file again, or remove that row"
    near = error.doc[error.pos : error.pos + 20]
    return f"is not valid JSON ({error.msg.removesuffix(' at')} at {near!r}); mend or remove it"

"""JSON Lines, and JSON that holds an array of rows."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, islice
from typing import Any

import pyarrow as pa

from padwise._errors import DataError
from padwise._files.file import Part, require_in_file
from padwise._files.formats import json_rows, json_text
from padwise._files.formats.format import ColumnChoice, Format, RecordBatches, SchemaAndBatches
from padwise._files.formats.json_chats import keeping_chats
from padwise._files.formats.json_ids import keeping_integers
from padwise._files.formats.json_text import JsonRow, first_text
from padwise._files.formats.lines import BadLine, byte_ranges, chunks_within, naming_lines
from padwise._files.options import read_option
from padwise._files.storage.content import Content
from padwise._schema.unify import conform, unify_schemas, with_same_columns

_SMALLEST_PART = 2**16
_BLOCKS_TO_FIND_A_COLUMN = 64
_NAMED_AS_LINES = re.compile(r"\.(ndjson|jsonl)(\.\w+)?$", re.IGNORECASE)
_NAMED_AS_JSON = re.compile(r"\.(nd)?jsonl?(\.\w+)?$", re.IGNORECASE)
_A_TABLE = (
    "holds a whole table keyed by row number; "
    'in pandas, write it with to_json(orient="records", lines=True)'
)


class _Json(Format):
    """What JSON Lines and JSON documents share.

    Each block of rows has types of its own. The schema that `read` returns is therefore only what
    is known before any row is read: the chosen columns, with the null type.
    """

    @abstractmethod
    def _blocks(self, content: Content) -> Iterator[Iterable[JsonRow]]: ...

    @abstractmethod
    def _batches(
        self, content: Content, columns: ColumnChoice, span: range | None
    ) -> RecordBatches: ...

    def is_certain(self, content: Content) -> bool:
        try:
            list(next(self._blocks(content), ()))
        except (BadLine, UnicodeError):
            return False
        return True

    def parts(self, content: Content, columns: ColumnChoice) -> list[Part]:
        return [Part(content.file, content.file.size, first_row=0)]

    def read(self, content: Content, columns: ColumnChoice, span: range | None) -> SchemaAndBatches:
        def batches() -> RecordBatches:
            with naming_lines(content, span.start if span else 0):
                blocks = keeping_integers(filter(len, self._batches(content, columns, span)))
                blocks = keeping_chats(blocks)
                yield from json_rows.limiting_keys(blocks, content.file.name, columns is not None)

        if span is None:
            self._check_start(content, columns)
        return pa.schema([(name, pa.null()) for name in columns or ()]), batches()

    def read_all(self, content: Content, columns: ColumnChoice) -> SchemaAndBatches:
        schema, batches = self.read(content, columns, None)
        if not (blocks := with_same_columns(list(batches))):
            return schema, iter(())
        starts = accumulate(map(len, blocks), initial=0)
        try:
            schema = unify_schemas(
                (f"the rows from {start}", block.schema)
                for block, start in zip(blocks, starts, strict=False)
            )
            # The cast also raises if an integer would be rounded by becoming a float.
            return schema, iter([conform(block, schema) for block in blocks])
        except DataError as error:
            raise DataError(f"{content.file.name}: {error}") from None

    def schema(self, content: Content, columns: ColumnChoice = None) -> pa.Schema:
        """Returns a schema guessed from the first rows, with null for an unknown type."""
        self._check_start(content, columns)
        with naming_lines(content, 0):
            return json_rows.guess_schema(list(next(self._blocks(content), ())), columns)

    def names(self, content: Content) -> list[str]:
        with naming_lines(content, 0):
            rows = chain.from_iterable(self._blocks(content))
            return [name for _, row in islice(rows, 1) for name in row]

    def _check_start(self, content: Content, columns: ColumnChoice) -> None:
        """Raises DataError if the file is a pandas table or its first blocks lack a column."""
        rows = chain.from_iterable(islice(self._blocks(content), _BLOCKS_TO_FIND_A_COLUMN))
        with naming_lines(content, 0):
            if _may_be_a_table(content):
                first = list(islice(rows, 2))
                if len(first) == 1 and _is_keyed_by_row_number(first[0][1]):
                    one_row = read_option(format="jsonl")
                    raise BadLine(first[0][0], f"{_A_TABLE}. If it is one row, pass {one_row}")
                rows = chain(first, rows)
            if columns is None:
                return
            # A key that only some rows lack is null in those rows. A key that never appears is a
            # mistake.
            keys: dict[str, None] = {}
            for _, row in rows:
                keys.update(dict.fromkeys(row))
                if all(name in keys for name in columns):
                    return
        if keys:
            require_in_file(content.file, columns, list(keys))


class JsonDocument(_Json):
    """An array of rows, or indented objects one after another."""

    name = "json"

    def recognizes(self, content: Content) -> bool:
        return re.match(r"\[|\{[ \t]*[\r\n]", first_text(content)) is not None

    def _blocks(self, content: Content) -> Iterator[list[JsonRow]]:
        yield from json_text.parse_document(json_text.chunks(content))

    def _batches(
        self, content: Content, columns: ColumnChoice, span: range | None
    ) -> RecordBatches:
        return (json_rows.from_rows(rows, columns) for rows in self._blocks(content))


class JsonLines(_Json):
    name = "json lines"

    def recognizes(self, content: Content) -> bool:
        if text := first_text(content):
            return text.startswith("{")
        # A blank file can only be JSON Lines, but a failed copy of any format is empty too. So the
        # file must be named as JSON, or hold a fair amount of white space.
        is_named = bool(content.file.options.format) or _is_named(content, _NAMED_AS_JSON)
        return len(content.head) >= 16 or is_named

    def is_certain(self, content: Content) -> bool:
        # A .txt file that has only blank lines is text, in which those lines are rows.
        is_text = content.file.named_format == "text"
        return super().is_certain(content) and not (is_text and not any(self._blocks(content)))

    def parts(self, content: Content, columns: ColumnChoice) -> list[Part]:
        parts = byte_ranges(content.file, self.name, _SMALLEST_PART)
        if len(parts) == 1 or not json_text.is_utf8(content):
            return super().parts(content, columns)
        self._check_start(content, columns)
        return parts

    def _blocks(self, content: Content) -> Iterator[Iterable[JsonRow]]:
        for first, lines in json_text.blocks(json_text.chunks(content)):
            if any(map(bytes.strip, json_text.each_line(lines))):
                yield json_text.parse_lines(first, lines)

    def _batches(
        self, content: Content, columns: ColumnChoice, span: range | None
    ) -> RecordBatches:
        text = chunks_within(content, span) if span else json_text.chunks(content)
        return (json_rows.from_lines(*block, columns) for block in json_text.blocks(text))


def _is_named(content: Content, extension: re.Pattern[str]) -> bool:
    """Returns whether the file has the extension, in a URL either before or after the query."""
    return any(map(extension.search, (content.file.name, content.file.url)))


def _may_be_a_table(content: Content) -> bool:
    """Returns whether the file starts like the default output of pandas' `to_json`.

    That output holds a whole frame as one object of objects, such as `{"text":{"0":"a","1":"b"}}`.
    """
    if content.file.options.format == "jsonl":
        return False
    if _is_named(content, _NAMED_AS_LINES):
        # The name says that the object is a row, unless it is spelled exactly as pandas would.
        return re.fullmatch(rb'\{"[^"]*":\{"[^\n]*', content.head) is not None
    return re.match(r'\{\s*"[^"]*"\s*:\s*\{', first_text(content)) is not None


def _is_keyed_by_row_number(value: dict[str, Any]) -> bool:
    """Returns whether `value` is an object of objects whose outer or inner keys are all numbers."""
    if not all(isinstance(inner, dict) and inner for inner in value.values()):
        return False
    return all(map(str.isdecimal, value)) or all(map(str.isdecimal, chain(*value.values())))

"""CSV and TSV with a header. A file is read twice, first for the types of its columns."""

import functools
import re
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from padwise._errors import DataError
from padwise._files import filenames
from padwise._files.file import Part, require_in_file
from padwise._files.formats import csv_records, csv_types
from padwise._files.formats.csv_header import TITLE_OR_UNNAMED
from padwise._files.formats.csv_records import BadQuote, CsvShape
from padwise._files.formats.format import ColumnChoice, Format, RecordBatches, SchemaAndBatches
from padwise._files.formats.lines import BadLine, Line, naming_lines
from padwise._files.formats.unreadable import lists_in_csv
from padwise._files.storage.content import Content
from padwise._schema.names import INPUT_IDS, is_named_as_text, is_named_as_tokens

_LIST_OF_NUMBERS = r"^\s*[\[(]\s*-?\d+[-\d\s,.]*[\])]\s*$"


class Csv(Format):
    name = "csv"
    goes_by_name = True

    def recognizes(self, content: Content) -> bool:
        return filenames.text_extension(content.file.name, content.file.url) in ("csv", "tsv")

    def parts(self, content: Content, columns: ColumnChoice) -> list[Part]:
        # A file is one part, because a reader that starts in the middle cannot tell whether a line
        # break is within quotes.
        return [Part.whole(content.file)]

    def read(self, content: Content, columns: ColumnChoice, span: range | None) -> SchemaAndBatches:
        with naming_lines(content, 0):
            layout = csv_records.shape_of(content)
            if not layout.names:
                return pa.schema([]), iter(())
            try:
                types = _types(content, layout)
            except BadQuote as bad:
                # Many programs write TSV without quoting, and a quote in it is only text.
                if bad.is_last or not _is_tsv(content, layout):
                    raise
                layout = replace(layout, has_quotes=False)
                types = _types(content, layout)
            indices = _column_indices(content, layout, types, columns)
        schema = pa.schema([(name, types[at]) for name, at in indices.items()])

        def batches() -> RecordBatches:
            with naming_lines(content, 0):
                for cells in _cells(content, layout):
                    arrays = [csv_types.parse(cells[at], types[at]) for at in indices.values()]
                    batch = pa.record_batch(arrays, schema=schema)
                    _refuse_token_lists(content, layout, batch)
                    yield batch

        return schema, batches()


def _is_tsv(content: Content, layout: CsvShape) -> bool:
    """Returns whether tabs separate the columns or, with one column, the file is named as TSV."""
    if len(layout.names) == 1:
        return filenames.text_extension(content.file.name, content.file.url) == "tsv"
    return layout.separator == "\t"


def _types(content: Content, layout: CsvShape) -> list[pa.DataType]:
    """Reads the file and returns, for each column, the narrowest type that fits all its cells."""
    candidates = [csv_types.spellings(name, layout.separator) for name in layout.names]
    has_line_breaks = False
    for cells in _cells(content, layout):
        candidates = list(map(csv_types.fitting, candidates, cells.columns))
        if _is_tsv(content, layout):
            has_line_breaks = has_line_breaks or any(map(_has_line_break, cells.columns))
        elif not any(candidates):
            break
    if has_line_breaks and len(layout.names) > 1:
        _refuse_stray_quotes(content, layout)
    return [spellings[0].type if spellings else pa.string() for spellings in candidates]


def _has_line_break(cells: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, r"[\r\n]")).as_py())


def _refuse_stray_quotes(content: Content, layout: CsvShape) -> None:
    """Raises DataError if a TSV file also parses with its quotes taken as plain text.

    Such a file is ambiguous: if it was written without quoting, two stray quotes would join the
    rows between them into one text.
    """
    try:
        lines = sum(map(len, _cells(content, replace(layout, has_quotes=False))))
    except BadLine:
        return
    raise DataError(
        f"{content.file.name} has {lines:,} rows if its quotes are plain text, and fewer if they "
        "enclose texts of several lines; save it as CSV or JSON Lines, which leave no doubt"
    )


def _column_indices(
    content: Content, layout: CsvShape, types: list[pa.DataType], columns: ColumnChoice
) -> dict[str, int]:
    """Maps the name of each column to read to its index in a record.

    A column that has neither a name nor any value is left out.
    """
    used = [at for at, name in enumerate(layout.names) if name or types[at] != pa.null()]
    if len(used) > 1 and not any(layout.names[1:]):
        raise BadLine(Line(layout.header_line), TITLE_OR_UNNAMED)
    names = [layout.names[at] or f"Unnamed: {at}" for at in used]  # as pandas names them
    require_in_file(content.file, columns, names)
    indices = dict(zip(names, used, strict=True))
    return indices if columns is None else {name: indices[name] for name in columns}


def _cells(content: Content, layout: CsvShape) -> RecordBatches:
    """Yields the rows with every cell as a string, without the empty rows of spreadsheets."""
    for line, block in csv_records.blocks(content, layout):
        for batch in _parse(block, line, layout).to_batches():
            if batch.num_columns > 1:
                is_filled = functools.reduce(
                    pc.or_, (pc.not_equal(column, "") for column in batch.columns)
                )
                batch = batch.filter(is_filled) if is_filled.false_count else batch
            yield batch


def _parse(block: bytes, first_line: int, layout: CsvShape) -> pa.Table:
    """Parses a block of records as strings. A wrong number of fields raises BadLine."""
    uneven = []

    def on_uneven(row: Any) -> str:
        if row.text.strip(f" \t{layout.separator}"):
            uneven.append(row)
        return "error" if uneven else "skip"

    names = list(map(str, range(len(layout.names))))
    try:
        return pa.csv.read_csv(
            pa.BufferReader(block),
            pa.csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=names),
            pa.csv.ParseOptions(
                delimiter=layout.separator,
                quote_char=layout.has_quotes and '"',
                newlines_in_values=True,
                invalid_row_handler=on_uneven,
            ),
            pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        if not uneven:
            raise
    row = uneven[0]
    found = re.search(rb"(?<![^\r\n])%b(?![^\r\n])" % re.escape(row.text[:4096].encode()), block)
    line = first_line + csv_records.count_lines(block[: found.start() if found else 0])
    raise BadLine(
        Line(line),
        f"has {row.actual_columns} fields, but the header in line {layout.header_line} has "
        f"{len(names)}; put quotes around texts that hold {layout.separator!r} or a line break, "
        "and delete any title above the header and any note below the rows",
    )


def _refuse_token_lists(content: Content, layout: CsvShape, batch: pa.RecordBatch) -> None:
    """Raises DataError if a text column seems to hold lists of token ids, such as "[1, 2]"."""
    texts = [field.name for field in batch.schema if field.type == pa.string()]
    lists = [
        name
        for name in texts
        if not is_named_as_text(name)
        and pc.all(pc.match_substring_regex(batch[name][:16], _LIST_OF_NUMBERS)).as_py()
    ]
    is_all = bool(lists) and lists == texts
    has_ids = any(name.endswith(INPUT_IDS) for name in texts)
    if is_all or has_ids or any(map(is_named_as_tokens, lists)):
        raise DataError(f"{content.file.name} {lists_in_csv(layout.separator.join(layout.names))}")

"""CSV and TSV. A file is read twice, first for the types of its columns."""

import bisect
import functools
import re
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from padwise._errors import DataError
from padwise._files.file import File, Part, require_in_file
from padwise._files.formats import csv_records, csv_types
from padwise._files.formats.csv_header import title_error
from padwise._files.formats.csv_records import BadQuote, CsvShape
from padwise._files.formats.format import ColumnChoice, Format, RecordBatches, SchemaAndBatches
from padwise._files.formats.lines import BadLine, Line, naming_lines
from padwise._files.formats.unreadable import lists_in_csv
from padwise._files.options import TABLES, read_option
from padwise._files.storage.content import Content
from padwise._schema.names import INPUT_IDS, is_named_as_text, is_named_as_tokens

_LIST_OF_NUMBERS = r"^\s*[\[(]\s*-?\d+[-\d\s,.]*[\])]\s*$"


class Csv(Format):
    name = "csv"
    goes_by_name = True

    def recognizes(self, content: Content) -> bool:
        return content.file.named_format in TABLES

    def parts(self, content: Content, columns: ColumnChoice) -> list[Part]:
        # A file is one part, because a reader that starts in the middle cannot tell whether a line
        # break is within quotes.
        return [Part.whole(content.file)]

    def read(self, content: Content, columns: ColumnChoice, span: range | None) -> SchemaAndBatches:
        file = content.file
        with naming_lines(content, 0):
            shape = csv_records.shape_of(content)
            if not shape.names:
                return pa.schema([]), iter(())
            try:
                types = _types(content, shape)
            except BadQuote as bad:
                # Many programs write TSV without quoting, and a quote in it is only text.
                if bad.is_last or not _may_lack_quoting(file, shape):
                    raise
                shape = replace(shape, has_quotes=False)
                types = _types(content, shape)
            indices = _column_indices(file, shape, types, columns)
        schema = pa.schema([(name, types[at]) for name, at in indices.items()])

        def batches() -> RecordBatches:
            with naming_lines(content, 0):
                for cells in _cells(content, shape):
                    arrays = [
                        _column(file, shape, cells[indices[field.name]], field) for field in schema
                    ]
                    batch = pa.record_batch(arrays, schema=schema)
                    _refuse_token_lists(file, shape, batch)
                    yield batch

        return schema, batches()


def _may_lack_quoting(file: File, shape: CsvShape) -> bool:
    """Returns whether the file is a TSV, and the user has left `quoting` open."""
    is_tsv = shape.separator == "\t" or (len(shape.names) == 1 and file.named_format == "tsv")
    return is_tsv and file.options.quoting is None


def _names(shape: CsvShape) -> list[str]:
    return [name or f"Unnamed: {at}" for at, name in enumerate(shape.names)]  # as in pandas


def _types(content: Content, shape: CsvShape) -> list[pa.DataType]:
    """Reads the file and returns, for each column, its given type or the narrowest that fits."""
    file, names = content.file, _names(shape)
    given = dict(file.options.column_types)
    if unknown := given.keys() - set(names):
        raise DataError(
            f"{file.name} has no column {min(unknown)!r}; give column_types only for some of "
            f"{names[:50]}"
        )
    given = dict.fromkeys(filter(is_named_as_text, names), pa.string()) | given
    guessed = {
        at: csv_types.Candidates(shape.separator, file.strict_csv)
        for at, name in enumerate(names)
        if name not in given
    }
    has_line_breaks = False
    for cells in _cells(content, shape):
        for at, candidates in guessed.items():
            candidates.add(cells[at])
        if _may_lack_quoting(file, shape):
            has_line_breaks = has_line_breaks or any(map(_has_line_break, cells.columns))
        elif not any(candidates.is_open for candidates in guessed.values()):
            break
    if has_line_breaks and (len(names) > 1 or file.strict_csv):
        _refuse_stray_quotes(content, shape)
    return [given[name] if name in given else guessed[at].type for at, name in enumerate(names)]


def _has_line_break(cells: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, r"[\r\n]")).as_py())


def _refuse_stray_quotes(content: Content, shape: CsvShape) -> None:
    """Raises DataError if a TSV file also parses with its quotes taken as plain text.

    Such a file is ambiguous: if it was written without quoting, two stray quotes would join the
    rows between them into one text.
    """
    try:
        lines = sum(map(len, _cells(content, replace(shape, has_quotes=False))))
    except BadLine:
        return
    raise DataError(
        f"{content.file.name} has {lines:,} rows if its quotes are plain text, and fewer if they "
        f"enclose texts of several lines; pass {read_option(quoting=False)} for the first, or "
        f"{read_option(quoting=True)} for the second"
    )


def _column_indices(
    file: File, shape: CsvShape, types: list[pa.DataType], columns: ColumnChoice
) -> dict[str, int]:
    """Maps the name of each column to read to its index in a record.

    A column that has neither a name nor any value is left out.
    """
    used = [at for at, name in enumerate(shape.names) if name or types[at] != pa.null()]
    line = shape.header_line
    if line and len(used) > 1 and not any(shape.names[1:]) and file.options.skip_rows is None:
        raise title_error(line, shape.first_line)
    names = _names(shape)
    require_in_file(file, columns, [names[at] for at in used])
    indices = {names[at]: at for at in used}
    return indices if columns is None else {name: indices[name] for name in columns}


def _column(file: File, shape: CsvShape, cells: pa.Array, field: pa.Field) -> pa.Array:
    """Converts cells to the type of `field`, or raises DataError for the first that is not one."""

    def fails(rows: int) -> bool:
        try:
            csv_types.parse(cells[:rows], field.type, shape.separator)
        except pa.ArrowInvalid:
            return True
        return False

    try:
        return csv_types.parse(cells, field.type, shape.separator)
    except pa.ArrowInvalid:
        cell = cells[bisect.bisect_left(range(1, len(cells)), True, key=fails)].as_py()
    raise DataError(
        f"{file.name}: column {field.name!r} holds {cell[:60]!r}, which is no {field.type}; mend "
        f"it, or pass {read_option(column_types={field.name: 'string'})}"
    )


def _cells(content: Content, shape: CsvShape) -> RecordBatches:
    """Yields the rows with every cell as a string, without the empty rows of spreadsheets."""
    for line, block in csv_records.blocks(content, shape):
        for batch in _parse(block, line, shape).to_batches():
            if batch.num_columns > 1:
                is_filled = functools.reduce(
                    pc.or_, (pc.not_equal(column, "") for column in batch.columns)
                )
                batch = batch.filter(is_filled) if is_filled.false_count else batch
            yield batch


def _parse(block: bytes, first_line: int, shape: CsvShape) -> pa.Table:
    """Parses a block of records as strings. A wrong number of fields raises BadLine."""
    uneven = []

    def on_uneven(row: Any) -> str:
        if row.text.strip(f" \t{shape.separator}"):
            uneven.append(row)
        return "error" if uneven else "skip"

    names = list(map(str, range(len(shape.names))))
    try:
        return pa.csv.read_csv(
            pa.BufferReader(block),
            pa.csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=names),
            pa.csv.ParseOptions(
                delimiter=shape.separator,
                quote_char=shape.has_quotes and '"',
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
    expected = f"the header in line {shape.header_line}" if shape.header_line else "column_names"
    raise BadLine(
        Line(line),
        f"has {row.actual_columns} fields, but {expected} has {len(names)}; put quotes around "
        f"texts that hold {shape.separator!r} or a line break, and delete any note below the "
        f"rows. If a title stands above this line, pass {read_option(skip_rows=line - 1)}. The "
        'keys "delimiter" and "quoting" say how fields are told apart',
    )


def _refuse_token_lists(file: File, shape: CsvShape, batch: pa.RecordBatch) -> None:
    """Raises DataError if a text column seems to hold lists of token ids, such as "[1, 2]"."""
    given = dict(file.options.column_types)
    texts = [field.name for field in batch.schema if field.type == pa.string()]
    guessed = [name for name in texts if name not in given]
    lists = [
        name
        for name in guessed
        if not is_named_as_text(name)
        and pc.all(pc.match_substring_regex(batch[name][:16], _LIST_OF_NUMBERS)).as_py()
    ]
    suspects = [name for name in guessed if name.endswith(INPUT_IDS)]
    suspects += lists if lists == texts else filter(is_named_as_tokens, lists)
    if suspects:
        as_text = read_option(column_types=dict.fromkeys(suspects, "string"))
        raise DataError(
            f"{file.name} {lists_in_csv(shape.separator.join(shape.names))}. To read them as "
            f"strings, pass {as_text}"
        )

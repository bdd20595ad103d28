"""Finds a CSV file's separator and header, going by the shape of its first rows.

A first row that may be a title, or may be data, is refused: taking it for the header would lose the
real names, or a row.
"""

import csv
import io
import re
from contextlib import suppress
from typing import NamedTuple

from padwise._files.file import File
from padwise._files.formats.csv_types import BOOLEAN, MISSING
from padwise._files.formats.lines import BadLine, Line
from padwise._files.options import read_option
from padwise._schema.names import TEXT, is_named_as_text

#: The separator for a file of one column, in which a comma is just text.
_NO_SEPARATOR = "\x1f"

_USUAL_SEPARATORS = ",;\t|"
_SAMPLE_ROWS = 50
_MOST_LINES_OF_A_TITLE = 10
_EARLIEST_YEAR = 1000
#: A number, a date, a time or a boolean. The names of columns are seldom any of these.
_VALUE = re.compile(rf"[-+]?\.?\d[\d.,:/ TZ+-]*([eE][-+]?\d+)?%?|-?(?i:inf)|{BOOLEAN}")
_MISSING = re.compile(f"({MISSING})?")
_SENTENCE = re.compile(r"\S+\s.*[.!?]", re.DOTALL)


class Row(NamedTuple):
    line: int
    #: The cells, without the spaces around them.
    cells: list[str]


Sample = list[Row]


def separator_and_rows(file: File, text: str, declared: str, line: int) -> tuple[str, Sample]:
    """Returns the separator of a CSV file and, unless the user has named the columns, some rows.

    `text` starts with the first row, whose line number is `line`. `declared` is the separator that
    Excel's `sep=` line gives, or is empty.
    """
    options = file.options
    candidates = options.delimiter or declared + _USUAL_SEPARATORS + _NO_SEPARATOR
    samples = {own: _sample(text, own, line, options.quoting is not False) for own in candidates}
    if names := options.column_names:
        separator = options.delimiter or declared or _separator_of_rows(file, samples, len(names))
        return separator, []
    splitting = {own: rows for own, rows in samples.items() if rows and len(rows[0].cells) > 1}
    separator = options.delimiter or _NO_SEPARATOR
    if splitting:
        separator = declared if declared in splitting else _best_separator(splitting)
    if not (rows := samples[separator]):
        if text.strip():
            raise _no_header(file, Row(line, []), "has a cell that is too long for a name")
        return separator, []
    if options.skip_rows is None:
        _refuse_title(rows, [] if splitting else list(samples.values()))
    return separator, rows


def require_header(file: File, rows: Sample) -> None:
    if file.strict_csv and file.options.skip_rows != 0 and _starts_with_data(rows):
        raise _no_header(file, rows[0], "looks like the rows below it, and not like a header")


def _sample(text: str, separator: str, line: int, has_quotes: bool) -> Sample:
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
    )
    rows, start = Sample(), line
    # A cell that is too long for the module `csv` ends the sample.
    with suppress(csv.Error):
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped) or (cells and not rows):
                rows.append(Row(start, stripped))
            if len(rows) == _SAMPLE_ROWS:
                break
            start = line + reader.line_num
    return rows


def _best_separator(samples: dict[str, Sample], width: int | None = None) -> str:
    """Returns the separator that gives the most rows `width` fields, or as many as the first has.

    In a tie, one that cuts through no quoted name wins, and then the tab. A tie that remains raises
    BadLine.
    """
    scores = {
        separator: (
            sum(len(row.cells) == (width or len(rows[0].cells)) for row in rows),
            not any('"' in name for name in rows[0].cells),
            separator == "\t",  # A name is unlikely to hold a tab.
        )
        for separator, rows in samples.items()
    }
    best, *tied = (separator for separator in scores if scores[separator] == max(scores.values()))
    if tied:
        raise BadLine(
            Line(samples[best][0].line),
            f"may be separated by {best!r} or by {tied[0]!r}; say which, as in "
            + read_option(delimiter=tied[0]),
        )
    return best


def _separator_of_rows(file: File, samples: dict[str, Sample], width: int) -> str:
    """Returns the separator of a file that has no header, and `width` columns."""
    fitting = {
        separator: rows
        for separator, rows in samples.items()
        if width > 1 and any(len(row.cells) == width for row in rows)
    }
    has_tabs = any(len(row.cells) > 1 for row in samples["\t"])
    if file.named_format == "tsv" and (has_tabs or not fitting):
        return "\t"
    if fitting:
        return _best_separator(fitting, width)
    return "," if width > 1 else _NO_SEPARATOR


def _refuse_title(rows: Sample, other_splits: list[Sample]) -> None:
    """Raises BadLine if the first of `rows` seems to be a title.

    If no separator splits that row, `other_splits` has the rows as each separator splits them.
    """
    if not other_splits:
        if header := _header_below_padded_title(rows):
            raise title_error(rows[0].line, header.line)
        return
    for table in filter(None, map(_table_below, other_splits)):
        # Texts that hold a comma each also look like a table, but they have no header of their own.
        if _heads_values(table) or not is_named_as_text(rows[0].cells[0]):
            raise title_error(rows[0].line, table[0].line)


def title_error(line: int, header_line: int) -> BadLine:
    return BadLine(
        Line(line),
        f"seems to be a title; if the table starts in line {header_line}, pass "
        f"{read_option(skip_rows=header_line - 1)}, and if line {line} is the header after all, "
        f"pass {read_option(skip_rows=line - 1)}",
    )


def _table_below(rows: Sample) -> Sample:
    """Returns the rows from near the top on, if most of them have one number of fields, above 1."""
    widths = [len(row.cells) for row in rows]
    if max(widths, default=1) == 1:
        return []
    width = max((own for own in widths if own > 1), key=widths.count)
    start, alike = widths.index(width), widths.count(width)
    is_near_top = start <= max(_MOST_LINES_OF_A_TITLE, alike)
    return rows[start:] if is_near_top and alike > max(1, 0.75 * (len(rows) - start)) else []


def _header_below_padded_title(rows: Sample) -> Row | None:
    """Returns the real header, if a spreadsheet has padded a title to the width of its table."""
    first, *below = (row for row in rows if len(row.cells) == len(rows[0].cells))
    used = [at for at in range(len(first.cells)) if any(row.cells[at] for row in below)]
    if len(used) < 2:
        return None
    # The first column may lack a name, as the index of pandas does.
    full = (at for at, row in enumerate(below) if all(row.cells[own] for own in used[1:]))
    if (start := next(full, len(below))) >= min(len(below), _MOST_LINES_OF_A_TITLE):
        return None
    header, names = below[start], [first.cells[at] for at in used]
    if not all(_is_name(header.cells[at]) for at in used if header.cells[at]):
        return None
    has_gap = not all(names[1:])
    if not _heads_values(below[start:]):
        is_whole = all(header.cells[at] for at in used)
        return header if has_gap and is_whole and not any(map(is_named_as_text, names)) else None
    if has_gap or not all(map(_is_name, names)):
        return header
    # Two rows of names are a header and a row with an odd value, such as "a,unknown", unless only
    # the first is followed by an empty row, or only the second has the column that is tokenized.
    is_set_apart = header.line > first.line + 1 and below[start + 1].line == header.line + 1
    has_text = [TEXT in map(str.lower, row.cells) for row in (first, *below)]
    return header if is_set_apart or (has_text[start + 1] and sum(has_text) == 1) else None


def _is_name(cell: str) -> bool:
    return not (_VALUE.fullmatch(cell) or _MISSING.fullmatch(cell))


def _columns(rows: Sample) -> list[tuple[str, list[str]]]:
    """Returns each cell of the first row, with the cells below it that are not missing."""
    first = rows[0].cells
    below = [row.cells for row in rows if len(row.cells) == len(first) and row.cells != first]
    return [
        (top, [cells[at] for cells in below if not _MISSING.fullmatch(cells[at])])
        for at, top in enumerate(first)
    ]


def _heads_values(rows: Sample) -> bool:
    """Returns whether the first row has a name above a column of numbers, dates or booleans."""
    return any(
        _is_name(top) and cells and all(map(_VALUE.fullmatch, cells))
        for top, cells in _columns(rows)
    )


def _starts_with_data(rows: Sample) -> bool:
    """Returns whether some cell of the first row is like those below it, and none is a name."""
    columns = _columns(rows)
    names_text = any(top.lower() == TEXT and top not in cells for top, cells in columns)
    if names_text or _heads_values(rows) or _is_numbered(columns):
        return False
    return any(_is_like(top, cells) for top, cells in columns if top)


def _is_like(top: str, cells: list[str]) -> bool:
    if _MISSING.fullmatch(top):
        return bool(cells) and all(map(_VALUE.fullmatch, cells))
    if _VALUE.fullmatch(top):
        return not cells or any(map(_VALUE.fullmatch, cells))
    if _SENTENCE.fullmatch(top):
        # A survey has questions for names, but no questions below them.
        sentences = filter(_SENTENCE.fullmatch, cells)
        return any(top[-1] != "?" or cell[-1] == "?" for cell in sentences)
    return top in cells


def _is_numbered(columns: list[tuple[str, list[str]]]) -> bool:
    """Returns whether the columns are named by years in a row, or from 0 as pandas names them."""
    tops = [top for top, _ in columns]
    numbers = [int(top) for top in tops if top.isdecimal() and len(top) < 5]
    if not numbers or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
        return False
    if numbers[0] >= _EARLIEST_YEAR:
        return len(numbers) > 1
    are_integers = all(cell.isdecimal() for _, cells in columns for cell in cells)
    is_all = numbers[0] == 0 and len(numbers) == len(tops) - (not tops[0])
    return is_all and (not tops[0] or not are_integers)


def _no_header(file: File, row: Row, problem: str) -> BadLine:
    names = [f"column_{at}" for at in range(len(row.cells))] or ["text", "label"]
    if file.options.skip_rows or not row.cells:
        otherwise = f'also set "skip_rows" to {row.line}'
    else:
        otherwise = f"pass {read_option(skip_rows=0)}"
    return BadLine(
        Line(row.line),
        f"{problem}; name all the columns, as in {read_option(column_names=names[:100])}. If that "
        f"line is the header after all, {otherwise}",
    )

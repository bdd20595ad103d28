"""Finds a CSV file's separator from its first rows, and detects a title above the header."""

import csv
import io
import re
from itertools import islice

from padwise._files.formats.lines import BadLine, Line
from padwise._schema.names import is_named_as_text

#: The separator for a file of one column, in which a comma is just text.
NO_SEPARATOR = "\x1f"
TITLE = "seems to be a title; delete what stands above the header"
TITLE_OR_UNNAMED = f"{TITLE}, or give each column a name"

_USUAL_SEPARATORS = ",;\t|"
_SAMPLE_ROWS = 50
_MOST_LINES_OF_A_TITLE = 10
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")

Sample = list[list[str]]


def separator_and_names(text: str, declared: str, line: int) -> tuple[str, list[str]]:
    """Returns the separator and the column names of a CSV file.

    `text` starts with the header, whose line number is `line`. `declared` is the separator that
    Excel's `sep=` line gives, or is empty.
    """
    samples = {
        candidate: _sample(text, candidate)
        for candidate in declared + _USUAL_SEPARATORS + NO_SEPARATOR
    }
    splitting = {
        candidate: rows for candidate, rows in samples.items() if rows and len(rows[0]) > 1
    }
    if splitting:
        separator = declared if declared in splitting else _best_separator(splitting, line)
        if _is_second_row_the_header(samples[separator]):
            raise BadLine(Line(line), TITLE_OR_UNNAMED)
    else:
        separator = NO_SEPARATOR
        is_table = any(map(_has_table_below, samples.values()))
        if is_table and not is_named_as_text(samples[separator][0][0].strip()):
            raise BadLine(Line(line), f"{TITLE} or, if it names the only column, quote the texts")
    return separator, [name.strip() for row in samples[separator][:1] for name in row]


def _sample(text: str, separator: str) -> Sample:
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator)
    return list(islice(filter(None, rows), _SAMPLE_ROWS))


def _best_separator(samples: dict[str, Sample], line: int) -> str:
    """Returns the separator that gives the most rows as many fields as the header.

    In a tie, one that cuts through no quoted name wins, and then the tab. A tie that remains raises
    BadLine.
    """
    scores = {
        separator: (
            sum(len(row) == len(rows[0]) for row in rows),
            not any('"' in name for name in rows[0]),
            separator == "\t",  # A name is unlikely to hold a tab.
        )
        for separator, rows in samples.items()
    }
    best, *tied = (separator for separator in scores if scores[separator] == max(scores.values()))
    if tied:
        raise BadLine(
            Line(line),
            f"may be separated by {best!r} or by {tied[0]!r}; put quotes around the names, "
            f"or add a first line such as sep={tied[0]}",
        )
    return best


def _has_table_below(rows: Sample) -> bool:
    """Returns whether most rows from near the top on have the same number of fields, above one."""
    widths = list(map(len, rows))
    start = next((at for at, width in enumerate(widths) if width > 1), None)
    if start is None:
        return False
    alike = widths.count(widths[start])
    is_near_top = start <= max(_MOST_LINES_OF_A_TITLE, alike)
    return is_near_top and alike > max(1, 0.75 * (len(widths) - start))


def _is_second_row_the_header(rows: Sample) -> bool:
    """Returns whether the first row seems to be a title, and the second row the real header.

    This catches a title that a spreadsheet has padded with separators to the width of its table.
    """
    alike = (row for row in rows if len(row) == len(rows[0]) and any(row))
    stripped = ([cell.strip() for cell in column] for column in zip(*alike, strict=True))
    columns = [column for column in stripped if any(column[1:])]
    if len(columns) < 2:
        return False
    names, seconds, *_ = zip(*columns, strict=True)
    if not all(seconds) or any(map(_NUMBER.fullmatch, seconds)):
        return False
    first_names_text = any(map(is_named_as_text, names))
    second_names_text = any(map(is_named_as_text, seconds))
    # The first column may lack a name, as the index of pandas does.
    if not all(names[1:]):
        return second_names_text or not first_names_text
    if first_names_text:
        return False
    heads_numbers = any(
        column[2:] and all(map(_NUMBER.fullmatch, column[2:])) for column in columns
    )
    return heads_numbers and (not names[0] or second_names_text)

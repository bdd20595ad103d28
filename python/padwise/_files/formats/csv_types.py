"""Infers the type of a CSV column, which is text unless all cells are numbers or booleans."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from padwise._schema.names import is_named_as_text


class Spelling(NamedTuple):
    """A type, and the regular expression that a cell must match to be read as that type."""

    type: pa.DataType
    pattern: str


# A number may have no leading zeros and no more digits than its type holds, because converting it
# would lose them. So a column with "007" stays text.
_FLOAT = r"-?(0|[1-9]\d{0,14})(%s\d+)?([eE][-+]?\d{1,2})?"
_DECIMAL_COMMA = Spelling(pa.float64(), _FLOAT % ",")
_SPELLINGS = [
    Spelling(pa.null(), ""),
    Spelling(pa.int64(), r"-?(0|[1-9]\d{0,17})"),
    Spelling(pa.float64(), _FLOAT % r"\."),
    Spelling(pa.bool_(), "(?i:true|false)"),
]


def spellings(name: str, separator: str) -> list[Spelling]:
    """Returns the spellings that the column `name` may have, the narrowest first."""
    if is_named_as_text(name):
        return []
    # A decimal comma is accepted only if ";" separates the columns. Otherwise "1,2" may well be a
    # list of classes.
    return [*_SPELLINGS, _DECIMAL_COMMA] if separator == ";" else _SPELLINGS


def fitting(candidates: list[Spelling], cells: pa.Array) -> list[Spelling]:
    """Returns the candidates that every cell fits. An empty cell fits all of them."""

    def fits(spelling: Spelling, cells: pa.Array) -> bool:
        matches = pc.match_substring_regex(cells, rf"^ *({spelling.pattern})? *$")
        return bool(pc.all(matches, min_count=0).as_py())

    return [
        spelling for spelling in candidates if fits(spelling, cells[:16]) and fits(spelling, cells)
    ]


def parse(cells: pa.Array, type: pa.DataType) -> pa.Array:
    """Converts strings to `type`. An empty cell becomes null, except in a text column."""
    if type == pa.string():
        return cells
    if type == pa.null():
        return pa.nulls(len(cells))
    cells = pc.replace_substring(pc.utf8_trim(cells, " "), ",", ".")
    return pc.if_else(pc.equal(cells, ""), None, cells).cast(type)

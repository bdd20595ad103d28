"""The type of a CSV column: text, unless all of it is written as numbers or as booleans are."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from padwise._schema.names import is_named_as_text


class Spelling(NamedTuple):
    type: pa.DataType
    pattern: str


# No leading zeros, and no more digits than the type holds: either would be lost.
_FLOAT = r"-?(0|[1-9]\d{0,14})(%s\d+)?([eE][-+]?\d{1,2})?"
_DECIMAL_COMMA = Spelling(pa.float64(), _FLOAT % ",")
_SPELLINGS = [
    Spelling(pa.null(), ""),
    Spelling(pa.int64(), r"-?(0|[1-9]\d{0,17})"),
    Spelling(pa.float64(), _FLOAT % r"\."),
    Spelling(pa.bool_(), "(?i:true|false)"),
]


def spellings(name: str, separator: str) -> list[Spelling]:
    """Those that a column may have, the narrowest first."""
    if is_named_as_text(name):
        return []
    # Beside other separators, "1,2" may well be a list of classes.
    return [*_SPELLINGS, _DECIMAL_COMMA] if separator == ";" else _SPELLINGS


def fitting(candidates: list[Spelling], cells: pa.Array) -> list[Spelling]:
    def fits(spelling: Spelling, cells: pa.Array) -> bool:
        matches = pc.match_substring_regex(cells, rf"^ *({spelling.pattern})? *$")
        return bool(pc.all(matches, min_count=0).as_py())

    return [each for each in candidates if fits(each, cells[:16]) and fits(each, cells)]


def parse(cells: pa.Array, type: pa.DataType) -> pa.Array:
    """An empty cell is null, except in text."""
    if type == pa.string():
        return cells
    if type == pa.null():
        return pa.nulls(len(cells))
    cells = pc.replace_substring(pc.utf8_trim(cells, " "), ",", ".")
    return pc.if_else(pc.equal(cells, ""), None, cells).cast(type)

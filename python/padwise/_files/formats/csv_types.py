"""Infers the type of a CSV column, which is text unless all cells are numbers or booleans."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from padwise._schema.types import Leaf
from padwise._schema.unify import plain_type

#: How pandas, R, Excel and databases write a missing value.
MISSING = r"(?i:na|#?n/a|-?nan|null|<na>)|None|#NA"
BOOLEAN = "(?i:true|false)"

# A number may have no leading zeros and no more digits than its type holds, because converting it
# would lose them. So a column with "007" stays text. Python writes floats below 1e16 in full.
_INTEGER = r"-?(0|[1-9]\d{0,17})"
_FLOAT = r"-?((0|[1-9]\d{0,14})(_\d+)?|[1-9]\d{15}_0)([eE][-+]?\d{1,3})?|[-+]?(?i:inf(inity)?)"
_SHORT_FLOAT = r"-?(0|[1-9]\d{0,14})(_\d+)?([eE][-+]?\d{1,2})?"
_LARGE_EXPONENT = r"[1-9].*[eE][-+]?\d{3}"


class Spelling(NamedTuple):
    """A type, and the regular expression that a cell must match to be read as that type."""

    type: pa.DataType
    pattern: str


class Candidates:
    """The types that one column may still have, as more and more of its cells are seen."""

    def __init__(self, separator: str, is_strict: bool) -> None:
        floats, missing = (_FLOAT, f"|{MISSING}") if is_strict else (_SHORT_FLOAT, "")
        points = [r"\.", ","] if _has_decimal_commas(separator) else [r"\."]
        self._is_empty, self._has_value = True, False
        self._spellings = [
            Spelling(pa.int64(), _INTEGER + missing),
            *(Spelling(pa.float64(), floats.replace("_", point) + missing) for point in points),
            Spelling(pa.bool_(), BOOLEAN + missing),
        ]

    @property
    def is_open(self) -> bool:
        """Whether further cells could change the type."""
        return bool(self._spellings)

    @property
    def type(self) -> pa.DataType:
        """The narrowest type that fits. "NA" is a missing value only beside some value."""
        if self._is_empty:
            return pa.null()
        return self._spellings[0].type if self._spellings and self._has_value else pa.string()

    def add(self, cells: pa.Array) -> None:
        self._is_empty = self._is_empty and _all_match(cells, "")
        self._has_value = self._has_value or not _all_match(cells, MISSING)
        self._spellings = [
            spelling
            for spelling in self._spellings
            if _all_match(cells, spelling.pattern)
            and (spelling.type != pa.float64() or _are_in_range(cells))
        ]


def _has_decimal_commas(separator: str) -> bool:
    """Returns whether "1,2" is a number. Between other separators it may be a list of classes."""
    return separator == ";"


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    """Returns whether each cell is empty or matches `pattern`, apart from spaces around it."""
    return pc.match_substring_regex(cells, rf"^ *({pattern})? *$")


def _all_match(cells: pa.Array, pattern: str) -> bool:
    # Most patterns fail on the first few cells, which spares matching the others.
    return not any(_matches(part, pattern).false_count for part in (cells[:16], cells))


def _are_in_range(cells: pa.Array) -> bool:
    """Returns whether no cell would become infinite or 0, as an id such as "12e999" would."""
    large = cells.filter(pc.match_substring_regex(cells, _LARGE_EXPONENT))
    values = parse(large, pa.float64(), ";")
    return not pc.and_(pc.is_finite(values), pc.not_equal(values, 0)).false_count


def parse(cells: pa.Array, type: pa.DataType, separator: str) -> pa.Array:
    """Converts strings to `type`. Except in a text column, a missing value becomes null."""
    if type == pa.null():
        return pa.nulls(len(cells))
    if Leaf.of((), plain_type(type)).kind == "text" or type in (pa.binary(), pa.large_binary()):
        return cells.cast(type)
    cells = pc.if_else(_matches(cells, MISSING), None, pc.utf8_trim(cells, " "))
    if _has_decimal_commas(separator):
        cells = pc.replace_substring(cells, ",", ".")
    return cells.cast(type)

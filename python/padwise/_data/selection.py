"""Checks on what users pass to choose the rows and columns of a `Dataset`."""

import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from padwise._data.cells import to_table
from padwise._errors import escaped
from padwise._util import Integers, arguments


def refuse_many(index: Any, rows: int) -> None:
    """Raises `TypeError` if `index` asks for several rows or columns, and names the remedy."""
    if isinstance(index, slice):
        call = f".select({range(rows)[index]})"
        raise TypeError(f"a Dataset takes no slice; for a view of those rows, call {call}")
    if isinstance(index, list | tuple | range) or math.prod(getattr(index, "shape", ())) != 1:
        raise TypeError(
            "a Dataset takes one row's number or one column's name; for a view, call "
            ".select(indices), .filter(mask) or .select_columns(names)"
        )


def true_positions(mask: Any, rows: int) -> Integers:
    """Checks a mask, and returns the positions at which it is true. A null counts as false."""
    if callable(mask) or not hasattr(mask, "__len__") or isinstance(mask, str):
        raise TypeError(
            f"filter takes a boolean for each row, not a {type(mask).__name__}, as in "
            'd.filter(d.lengths() <= 512) or d.filter(pyarrow.compute.equal(d["lang"], "en"))'
        )
    if len(mask) != rows:
        raise ValueError(f"the mask has {len(mask):,} values for {rows:,} rows")
    values = to_table({"mask": mask}, None)["mask"]
    if values.type not in (pa.bool_(), pa.null()) and rows:
        raise TypeError(
            f"the mask holds {escaped(values.type)}, not booleans; "
            "for the numbers of rows, call select"
        )
    return np.flatnonzero(values.cast(pa.bool_()).fill_null(False).to_numpy())


def count_test_rows(test_size: Any, rows: int) -> int:
    if isinstance(test_size, float | np.floating):
        if not 0 < test_size < 1:
            raise ValueError(f"as a share, test_size must lie between 0 and 1, not {test_size}")
        # The fraction is taken as written, so 0.07 of 100 rows is 7. Float rounding would give 8.
        count = math.ceil(Fraction(str(test_size)) * rows)
    else:
        count = arguments.integer("test_size", test_size, 1)
    if count >= rows:
        raise ValueError(f"test_size={test_size} leaves none of the {rows:,} rows to train on")
    return count


def check_names(names: Sequence[Any]) -> None:
    """Checks that the column names of a result are distinct strings, and that there are some."""
    if not names:
        raise ValueError("no column would be left")
    if other := [name for name in names if not isinstance(name, str)]:
        raise TypeError(f"column names must be strings, not {other[0]!r}")
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise ValueError(f"two columns would be named {name!r}; remove or rename one first")

"""Converts columns of Python lists, arrays and tensors to Arrow, with the help of the core."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from padwise import _native
from padwise._errors import DataError
from padwise._schema.chats import are_chat_values, chat_array
from padwise._schema.choosing import require_columns
from padwise._schema.types import MAX_DEPTH, Path

#: The Python values of the columns that hold no numbers, by the path of the column.
ObjectCells = dict[Path, Sequence[object]]


def transpose(
    rows: Sequence[Any], wanted: Sequence[str] | None, parent: Path = ()
) -> dict[str, list[Any]]:
    """Turns a list of row dicts into a dict of columns: those in `wanted`, or else all.

    If the rows are the values of a struct column, `parent` is the path of that column. Only then
    may a row be None.
    """
    names: dict[str, None] = {}
    for number, row in enumerate(rows):
        if type(row) is dict or isinstance(row, Mapping):
            if row.keys() != names.keys():
                names.update(dict.fromkeys(row))
        elif row is not None or not parent:
            where = f"column {'.'.join(parent)!r}, " if parent else ""
            raise DataError(f"{where}row {number} is a {type(row).__name__}, not a dict")
    columns = {}
    for name in names if wanted is None else require_columns(names, wanted):
        try:
            columns[name] = [None if row is None else row[name] for row in rows]
        except KeyError:
            number = next(n for n, row in enumerate(rows) if row is not None and name not in row)
            raise DataError(
                f"column {'.'.join((*parent, name))!r} is missing from row {number}; "
                "columns=[...] leaves a column out"
            ) from None
    return columns


def to_table(
    columns: Mapping[str, Any], objects: ObjectCells | None, parent: Path = ()
) -> pa.Table:
    """Converts a mapping of columns to an Arrow table.

    If `objects` is given, Python values that are not numbers are stored there unconverted, and the
    table gets a column of nulls as their placeholder.
    """
    arrays = {}
    for name, cells in columns.items():
        if not isinstance(name, str):
            raise TypeError(f"column names must be strings, not {name!r}")
        try:
            arrays[name] = _to_array((*parent, name), cells, objects)
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise DataError(
                f"column {'.'.join((*parent, name))!r} cannot be held in Arrow ({error}); "
                "columns=[...] leaves it out"
            ) from None
    if len({len(array) for array in arrays.values()}) > 1:
        rows = ", ".join(f"{name!r} has {len(array)}" for name, array in arrays.items())
        raise DataError(f"the columns differ in their number of rows: {rows}")
    return pa.table(arrays)


def _to_array(path: Path, cells: Any, objects: ObjectCells | None) -> pa.Array | pa.ChunkedArray:
    name = ".".join(path)
    if len(path) > MAX_DEPTH:
        raise DataError(f"column {name!r}: dicts nest more than {MAX_DEPTH} deep")
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    if hasattr(cells, "iloc"):
        return _to_array(path, _from_series(cells), objects)
    if hasattr(cells, "__arrow_c_stream__"):
        return pa.chunked_array(cells)
    if hasattr(cells, "__arrow_c_array__"):
        return pa.array(cells)
    is_one = isinstance(cells, str | bytes) or getattr(cells, "ndim", None) == 0
    if is_one or not hasattr(cells, "__len__"):
        raise DataError(f"column {name!r} is one {type(cells).__name__}, not a value for each row")
    if isinstance(cells, Mapping):
        return to_table(cells, objects, path).to_struct_array()
    if isinstance(cells, np.ma.MaskedArray):
        cells = cells.tolist()
    if hasattr(cells, "ndim") and (array := _from_grid(to_numpy(cells))) is not None:
        return array

    cells = cells if type(cells) is list else list(cells)
    if objects is None and are_chat_values(name, cells):
        return chat_array(name, cells)
    first = next((cell for cell in cells if cell is not None), None)
    if isinstance(first, Mapping) and first:
        members = to_table(transpose(cells, None, path), objects, path)
        arrays = [column.combine_chunks() for column in members.columns]
        nulls = pa.array([cell is None for cell in cells])
        return pa.StructArray.from_arrays(arrays, members.column_names, mask=nulls)
    if (levels := _native.read_cells(name, cells, _simplify, MAX_DEPTH)) is not None:
        return _from_levels(levels)
    if objects is not None:
        objects[path] = cells
        return pa.nulls(len(cells), pa.string() if isinstance(first, str) else pa.binary())
    return pa.array(cells)


def _from_series(series: Any) -> Any:
    """Returns the values of a pandas series as an Arrow or NumPy array.

    In a float column, NaN stays a number, as it is for torch. In an object column, NaN is how
    pandas marks a missing value, so it becomes None.
    """
    if not isinstance(series.dtype, np.dtype):
        return pa.array(series)
    cells = series.to_numpy()
    return np.where(series.isna(), None, cells) if cells.dtype == object else cells


def _from_grid(grid: NDArray[Any]) -> pa.Array | None:
    """Converts a NumPy array that holds a whole column, or returns None if it is not numeric.

    Each axis after the first becomes a level of lists, so shape (2, 3) gives 2 lists of 3 numbers.
    An array with too many axes also gives None.
    """
    if grid.dtype.kind not in "iufb" or grid.ndim > MAX_DEPTH:
        return None
    array = pa.array(np.ascontiguousarray(grid, grid.dtype.newbyteorder("=")).reshape(-1))
    for axis in range(grid.ndim - 1, 0, -1):
        lists = int(np.prod(grid.shape[:axis]))
        offsets = np.arange(lists + 1, dtype=np.int64) * grid.shape[axis]
        array = pa.LargeListArray.from_arrays(offsets, array)
    return array


def _from_levels(levels: list[tuple[NDArray[Any] | None, NDArray[np.int64]]]) -> pa.Array:
    """Builds an Arrow array from the result of `_native.read_cells`.

    Each level, outermost first, has its list offsets and the positions of its nulls. The innermost
    level has the values in place of offsets, or None if it holds only nulls.
    """
    array = None
    for items, null_positions in reversed(levels):
        if items is None:
            array = pa.nulls(len(null_positions))
            continue
        nulls = None
        if len(null_positions):
            nulls = np.zeros(len(items) - (array is not None), bool)
            nulls[null_positions] = True
        if array is None:
            array = pa.array(items, mask=nulls)
        else:
            mask = None if nulls is None else pa.array(nulls)
            array = pa.LargeListArray.from_arrays(items, array, mask=mask)
    return pa.nulls(0) if array is None else array


def to_numpy(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):
        # NumPy has no bfloat16.
        narrow_float = value.is_floating_point() and value.element_size() < 4
        value = (value.float() if narrow_float else value).detach().cpu()
    return np.asarray(value)


def _simplify(cell: Any) -> object:
    """Converts a cell to a list or an int64, float64 or bool array, which the core can read.

    Returns `NotImplemented` for a cell that has no such form.
    """
    if isinstance(cell, range):
        return list(cell)
    if not hasattr(cell, "ndim"):
        return NotImplemented
    if isinstance(cell, np.ma.MaskedArray):
        return cell.tolist()
    array = to_numpy(cell)
    if array.dtype.kind == "O" or (array.dtype == np.uint64 and np.any(array >= 2**63)):
        return array.tolist()
    dtype = {"i": np.int64, "u": np.int64, "f": np.float64, "b": np.bool_}.get(array.dtype.kind)
    return NotImplemented if dtype is None else np.require(array, dtype, ["C", "A", "E"])

"""Copies chosen rows into compact Arrow arrays."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyarrow import types

from padwise import _native
from padwise._data.source import Source, member
from padwise._errors import DataError
from padwise._schema.roles import Axis
from padwise._schema.types import Leaf, is_list, list_array, list_lengths, offsets_of, storage_array
from padwise._schema.unify import cast_array
from padwise._util import Integers

#: A run of consecutive rows: the number of its chunk, its first row in that chunk, and its length.
RowRun = tuple[int, int, int]

#: In `row_bytes`, the fixed cost of one run equals the cost of measuring about this many rows.
_ROWS_LIKE_A_RUN = 1000


def runs_of(source: Source, rows: Integers) -> list[RowRun]:
    """Returns `rows` as runs, merging consecutive rows that lie in the same chunk.

    For example, rows 3, 4, 5 and 9 of the first chunk give `[(0, 3, 3), (0, 9, 1)]`.
    """
    chunks = np.searchsorted(source.starts, rows, "right") - 1
    starts_run = np.ones(len(rows), bool)
    starts_run[1:] = (rows[1:] != rows[:-1] + 1) | (chunks[1:] != chunks[:-1])
    first = np.flatnonzero(starts_run)
    offsets = rows[first] - source.starts[chunks[first]]
    counts = np.append(first[1:], len(rows)) - first
    return list(zip(chunks[first].tolist(), offsets.tolist(), counts.tolist(), strict=True))


def runs_within(source: Source, rows: range) -> list[RowRun]:
    """Returns what `runs_of` does for consecutive rows, without making an array of them."""
    runs, start = [], rows.start
    while start < rows.stop:
        chunk = int(source.starts.searchsorted(start, "right")) - 1
        stop = min(int(source.starts[chunk + 1]), rows.stop)
        runs.append((chunk, start - int(source.starts[chunk]), stop - start))
        start = stop
    return runs


def gather(source: Source, leaf: Leaf, runs: list[RowRun]) -> pa.Array:
    """Copies the rows in `runs` from a column of any type into one array.

    It avoids pyarrow's `take`, which would first concatenate the whole column.
    """
    if not runs:
        return pa.nulls(0, leaf.type)
    path, name = leaf.path, leaf.name
    arrays = {chunk: source.chunks[chunk][path[0]] for chunk in {run[0] for run in runs}}
    slices = [arrays[chunk].slice(start, count) for chunk, start, count in runs]
    try:
        for run_slice in slices:
            run_slice.validate()
        # The slices are compacted first, because a cast would process all of a slice's parent.
        parts = [member(pa.concat_arrays(alike), path) for alike in _alike(slices)]
        parts = [cast_array(part, leaf.type, name) for part in parts]
        gathered = pa.concat_arrays(parts) if len(parts) > 1 else parts[0]
        gathered.validate(full=True)
    except (pa.ArrowInvalid, pa.ArrowIndexError) as error:
        where = _first_corrupt(source, slices, runs)
        raise DataError(f"column {name!r}{where}: the Arrow data is corrupt: {error}") from None
    return gathered


def _alike(slices: list[pa.Array]) -> Iterator[list[pa.Array]]:
    """Yields groups of neighbouring slices that have one type, and so are cheap to concatenate.

    A slice that holds a dictionary stays alone, because the dictionaries would have to be merged.
    """
    for type, group in itertools.groupby(slices, lambda run_slice: run_slice.type):
        alike = list(group)
        yield from ([run_slice] for run_slice in alike) if "dictionary<" in str(type) else [alike]


def _first_corrupt(source: Source, slices: list[pa.Array], runs: list[RowRun]) -> str:
    """Returns the part of an error message that names the first corrupt row, or "" if none is."""
    for run_slice, (chunk, start, count) in zip(slices, runs, strict=True):
        for index in range(count):
            try:
                run_slice.slice(index, 1).validate(full=True)
            except pa.ArrowException:
                return f", {source.describe(int(source.starts[chunk]) + start + index)}"
    return ""


def can_fill(leaf: Leaf) -> bool:
    """Returns whether `fill` can copy this column, which is much faster than `gather`."""
    plain = leaf.type in (leaf.values, pa.list_(leaf.values), pa.large_list(leaf.values))
    return plain and leaf.is_numeric and not types.is_null(leaf.values)


def fill(
    view: _native.View,
    columns: tuple[_native.Column, ...],
    positions: Integers,
    target: Leaf,
    features: tuple[Axis, ...] = (),
    separator: object = "repeat",
    null: int | None = None,
) -> tuple[pa.Array, pa.Array]:
    """Has the core copy the rows at `positions` from the first of `columns`.

    Returns the rows as an array of `target.type`, and a second array that, for a packed view, has
    the lengths of each pack's pieces. Any other column is one that `separator` refers to.
    """
    dtype = {"halffloat": "float16", "float": "float32", "double": "float64"}.get(
        str(target.values), str(target.values)
    )
    how = {"dtype": dtype, "features": features, "separator": separator, "null": null}
    values, offsets, pieces, piece_offsets = view.export(columns, how, positions)
    array = pa.array(values.reshape(-1))
    for axis in range(len(features), 0, -1):
        size = values.shape[axis]
        if target.sizes[axis] is None:
            bounds = np.arange(math.prod(values.shape[:axis]) + 1) * size
            array = pa.LargeListArray.from_arrays(bounds, array)
        else:
            array = pa.FixedSizeListArray.from_arrays(array, size)
    if target.depth:
        array = cast_array(array, target.type.value_type, target.name)
        array = list_array(target.type, offsets, array)
    return array, list_array(pa.list_(pa.int32()), piece_offsets, pa.array(pieces, "int32"))


def row_bytes(source: Source, rows: Integers | None) -> Integers:
    """Estimates the bytes that each of `rows` takes once it is copied. None means all rows."""
    if rows is None:
        batches = source.chunks
    elif np.count_nonzero(rows[1:] != rows[:-1] + 1) * _ROWS_LIKE_A_RUN > source.starts[-1]:
        # The rows are so scattered that measuring the whole source is faster.
        return row_bytes(source, None)[rows]
    else:
        batches = [source.chunks[chunk].slice(*span) for chunk, *span in runs_of(source, rows)]
    sizes, start = np.zeros(sum(map(len, batches)), np.int64), 0
    for batch in batches:
        for array in batch.columns:
            sizes[start : start + len(batch)] += _bytes_of(array)
        start += len(batch)
    return sizes


def _bytes_of(array: pa.Array) -> Integers:
    """Estimates the bytes of each row of `array`, including its offsets."""
    array = storage_array(array)
    type, rows = array.type, len(array)
    if types.is_struct(type):
        return sum(map(_bytes_of, array.flatten()), np.zeros(rows, np.int64))
    if is_list(type):
        lengths = list_lengths(array).clip(0)
        if types.is_primitive(type.value_type):
            return np.asarray(4 + lengths * _width(type.value_type))
        before = offsets_of(_bytes_of(array.flatten()))
        return np.asarray(4 + np.diff(before.take(np.cumsum(lengths), mode="clip"), prepend=0))
    if type in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()) and rows:
        width = 4 if type in (pa.string(), pa.binary()) else 8
        offsets = np.frombuffer(array.buffers()[1], f"i{width}", rows + 1, array.offset * width)
        return np.asarray(width + np.diff(offsets).clip(0), np.int64)
    if type in (pa.string_view(), pa.binary_view()) and rows:
        views = np.frombuffer(array.buffers()[1], np.int32, rows * 4, array.offset * 16)
        return np.asarray(8 + views[::4].clip(0), np.int64)
    if types.is_dictionary(type) and len(array.dictionary) and rows:
        indices = np.array(array.indices.fill_null(0), np.int64).clip(0, len(array.dictionary) - 1)
        first, last = indices.min(), indices.max()
        return np.asarray(_bytes_of(array.dictionary[first : last + 1])[indices - first])
    bytes_per_row = _width(type) if types.is_primitive(type) else -(-array.nbytes // max(rows, 1))
    return np.full(rows, bytes_per_row, np.int64)


def _width(type: pa.DataType) -> int:
    return 0 if types.is_null(type) else int(-(-type.bit_width // 8))

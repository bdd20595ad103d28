"""Restores integer columns. JSON has one kind of number, and some writers spell 1 as 1.0."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from padwise._files.formats.json_text import JsonRow
from padwise._files.formats.lines import BadLine
from padwise._schema.classify import classify_by_fixed_names
from padwise._schema.names import INPUT_IDS, LABELS, LOSS_MASK
from padwise._schema.roles import Column
from padwise._schema.types import Leaf, list_lengths

_EXACT_FLOATS = 2**53


def with_integer_ids(batch: pa.RecordBatch, rows: list[JsonRow]) -> pa.RecordBatch:
    """Returns `batch` with columns of whole floats cast to integers where integers were meant.

    Integers were meant if the column holds ids, or if `rows` spell any of its values as an integer.
    """
    columns = classify_by_fixed_names(batch.schema)
    arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
    for column in columns.values():
        leaf, name = column.leaf, column.name
        if leaf.kind != "float" or len(leaf.path) > 1:
            continue
        array = arrays[name]
        if not _is_whole(array):
            continue
        if not (_holds_ids(column, batch) or _has_integer([row.get(name) for _, row in rows])):
            continue
        if has_inexact_floats(array):
            at = next(at for at in range(len(array)) if has_inexact_floats(array.slice(at, 1)))
            problem = "holds a float too large to be exact; write its ids as integers"
            raise BadLine(rows[at][0], f"column {name!r} {problem}")
        arrays[name] = _as_integers(array, leaf.depth)
    return pa.record_batch(arrays)


def keeping_integers(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yields the batches, with whole floats as integers in a column that held integers before."""
    integers: set[str] = set()
    for batch in batches:
        arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
        for name, array in arrays.items():
            leaf = Leaf.of((name,), array.type)
            if leaf.values == pa.int64():
                integers.add(name)
            elif leaf.kind == "float" and name in integers:
                if _is_whole(array) and not has_inexact_floats(array):
                    arrays[name] = _as_integers(array, leaf.depth)
                else:
                    integers.remove(name)
        yield pa.record_batch(arrays)


def _as_integers(array: pa.Array, depth: int) -> pa.Array:
    kind = pa.int64()
    for _ in range(depth):
        kind = pa.list_(kind)
    return array.cast(kind)


def has_inexact_floats(array: pa.Array) -> bool:
    """Returns whether `array` holds a float so large that it could be a rounded integer."""
    if pa.types.is_list(array.type):
        return has_inexact_floats(array.flatten())
    if pa.types.is_struct(array.type):
        return any(map(has_inexact_floats, array.flatten()))
    return (
        pa.types.is_floating(array.type) and (pc.max(pc.abs(array)).as_py() or 0) >= _EXACT_FLOATS
    )


def _is_whole(array: pa.Array) -> bool:
    while pa.types.is_list(array.type):
        array = array.flatten()
    return pc.all(pc.and_(pc.is_finite(array), pc.equal(array, pc.floor(array)))).as_py() is True


def _holds_ids(column: Column, batch: pa.RecordBatch) -> bool:
    """Returns whether a column holds token ids or other per-token integers."""
    if column.key != (LABELS,) or not column.leaf.depth:
        # Trainers multiply their losses by a `loss_mask`, so its floats stay floats.
        return column.role in ("tokens", "per_token") and column.companion != LOSS_MASK
    # Lists of float labels are multi-label targets if they all have one length, and that length is
    # not the length of the input ids.
    lengths = list_lengths(batch[column.name])
    if len(np.unique(lengths[lengths > 0])) > 1:
        return True
    ids = batch[INPUT_IDS] if INPUT_IDS in batch.schema.names else None
    return isinstance(ids, pa.ListArray) and np.array_equal(list_lengths(ids), lengths)


def _has_integer(value: Any) -> bool:
    return any(map(_has_integer, value)) if isinstance(value, list) else isinstance(value, int)

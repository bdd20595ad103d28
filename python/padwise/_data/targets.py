"""Counts the tokens that are training targets, according to the stored labels and masks."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from padwise._schema.names import ATTENTION_MASK, LABELS, TARGET_MASKS
from padwise._schema.roles import Column, Columns
from padwise._schema.types import is_list, list_lengths, offsets_of, storage_array
from padwise._util import Integers
from padwise._util.arguments import INT64_MAX


def target_columns(columns: Columns, main: Column) -> list[Column]:
    """Returns the plain list columns that decide which tokens of `main` are targets.

    These are its labels and masks such as `completion_mask`. Its attention mask is included only if
    one of those exists.
    """

    def decides(column: Column) -> bool:
        is_own = column.key == (LABELS,) or column.ids == main.key
        is_labels = is_own and (column.role == "labels" or _is_float_labels(column))
        is_gate = is_own and column.companion in TARGET_MASKS
        return is_labels or is_gate or column.key in map(main.companion_key, TARGET_MASKS)

    plain = [
        column
        for column in columns.values()
        if len(column.key) == column.leaf.depth == 1 == main.leaf.depth
    ]
    found = [column for column in plain if column.leaf.is_numeric and decides(column)]
    masks = [
        column for column in plain if (column.ids, column.companion) == (main.key, ATTENTION_MASK)
    ]
    return found and [*found, *(mask for mask in masks if mask.leaf.is_numeric)]


def _is_float_labels(column: Column) -> bool:
    return column.is_labels and column.leaf.kind == "float"


def count_targets(
    batch: pa.RecordBatch, columns: list[Column], start: int = 0, stop: int = INT64_MAX
) -> Integers:
    """Returns the number of targets in each row, among its tokens from `start` up to `stop`.

    A token is a target if all `columns` say so. Within a row, they must have the same length.
    """
    lengths = list_lengths(batch[columns[0].name])
    is_target = np.logical_and.reduce(
        [_is_target(batch[column.name], column) for column in columns]
    )
    before = offsets_of(is_target)
    firsts = np.cumsum(lengths) - lengths
    ends, starts = (firsts + np.minimum(lengths, bound) for bound in (stop, start))
    return np.asarray(before[ends] - before[starts], np.int64)


def holds_token_ids(batch: pa.RecordBatch, labels: Column) -> bool:
    """Returns whether `labels` look like token ids, and not like multi-hot classes or scores."""
    values = _values(batch[labels.name])
    return labels.leaf.kind == "int" and bool((values > 1).any())


def _is_target(lists: pa.Array, column: Column) -> NDArray[np.bool_]:
    return _values(lists) >= 0 if column.is_labels else _values(lists) > 0


def _values(lists: pa.Array) -> NDArray[np.float64]:
    """Returns the values of all lists as floats. A null becomes NaN, which is never a target."""
    lists = storage_array(lists)
    if not is_list(lists.type):
        return np.zeros(0)
    return np.asarray(lists.flatten().cast(pa.float64(), safe=False), np.float64)

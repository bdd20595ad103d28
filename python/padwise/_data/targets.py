"""Counts the tokens that stored labels and masks make targets."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from padwise._schema.names import ATTENTION_MASK, LABELS, TARGET_GATES
from padwise._schema.roles import Column, Columns
from padwise._schema.types import is_list, list_lengths, storage_array
from padwise._util import Integers
from padwise._util.arguments import INT64_MAX


def target_columns(columns: Columns, main: Column) -> list[Column]:
    """The plain lists that say which of the tokens of `main` are targets."""

    def decides(column: Column) -> bool:
        is_own = column.key == (LABELS,) or column.ids == main.key
        is_labels = is_own and (column.role == "labels" or _is_float_labels(column))
        is_gate = is_own and column.companion in TARGET_GATES
        return is_labels or is_gate or column.key in map(main.companion_key, TARGET_GATES)

    plain = [it for it in columns.values() if len(it.key) == it.leaf.depth == 1 == main.leaf.depth]
    found = [it for it in plain if it.leaf.is_numeric and decides(it)]
    masks = [it for it in plain if (it.ids, it.companion) == (main.key, ATTENTION_MASK)]
    return found and [*found, *(it for it in masks if it.leaf.is_numeric)]


def _is_float_labels(column: Column) -> bool:
    return column.is_labels and column.leaf.kind == "float"


def lengths_of(batch: pa.RecordBatch, column: Column) -> Integers:
    return list_lengths(batch[column.name])


def count_targets(
    batch: pa.RecordBatch, columns: list[Column], start: int = 0, stop: int = INT64_MAX
) -> Integers:
    """For each row, its targets from `start` up to `stop`. `columns` must have equal lengths."""
    lengths = lengths_of(batch, columns[0])
    is_target = np.logical_and.reduce([_is_target(batch[it.name], it) for it in columns])
    before = np.concatenate([[0], np.cumsum(is_target)])
    firsts = np.cumsum(lengths) - lengths
    ends, starts = (firsts + np.minimum(lengths, bound) for bound in (stop, start))
    return np.asarray(before[ends] - before[starts], np.int64)


def holds_token_ids(batch: pa.RecordBatch, labels: Column) -> bool:
    """Multi-hot classes and scores are none."""
    values = _values(batch[labels.name])
    return labels.leaf.kind == "int" and bool((values > 1).any())


def _is_target(lists: pa.Array, column: Column) -> NDArray[np.bool_]:
    return _values(lists) >= 0 if column.is_labels else _values(lists) > 0


def _values(lists: pa.Array) -> NDArray[np.float64]:
    """A null is NaN, and so no target."""
    lists = storage_array(lists)
    if not is_list(lists.type):
        return np.zeros(0)
    return np.asarray(lists.flatten().cast(pa.float64(), safe=False), np.float64)

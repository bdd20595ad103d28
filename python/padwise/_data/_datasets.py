"""Reads Hugging Face datasets. The only module that uses private parts of `datasets`."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from padwise._data._source import Fragment, table_batches
from padwise._errors import DataError
from padwise._schema import _columns
from padwise._util import Integers

_STEPS_BY_PLACE = ("Take", "Skip", "Step", "Cycling", "Horizontally")


def is_a(value: object, class_name: str) -> bool:
    """Whether `value` is a `datasets.<class_name>`, without importing the package."""
    module = sys.modules.get("datasets")
    return isinstance(value, getattr(module, class_name, ()))


def choose_split(splits: Any, split: str | None) -> Any:
    """One dataset of a `DatasetDict`."""
    if split is None and len(splits) == 1:
        return next(iter(splits.values()))
    if split not in splits:
        problem = "there are several splits" if split is None else f"there is no split {split!r}"
        raise DataError(f"{problem}; choose one of {', '.join(map(repr, splits))} with split=")
    return splits[split]


def open_dataset(dataset: Any, columns: Sequence[str] | None) -> tuple[Fragment, Integers | None]:
    """The dataset's table, and the rows of it that `shuffle`, `filter` or `select` left."""
    form = dataset.format
    if form["type"] == "custom":
        raise DataError(
            "the dataset has a transform, which runs on Python rows and would be skipped; "
            "apply it with .map(), or remove it with .with_format(None)"
        )
    if columns is None:
        columns = _columns.choose(dataset.data.schema, None)
        if not form["output_all_columns"]:
            columns = [name for name in columns if name in form["columns"]]
    names = _columns.require(dataset.column_names, columns)
    _columns.warn_of_lost_boundaries(dataset.column_names, names)
    metadata = dataset.features.arrow_schema.metadata
    # A mapped table pickles as its path, and the steps that were applied to it.
    reopen = functools.partial(_batches, dataset.data, names, metadata)
    fragment = Fragment(reopen(), reopen=reopen if dataset.cache_files else None)
    if dataset._indices is None:
        return fragment, None
    return fragment, dataset._indices.column(0).to_numpy().astype(np.int64)


def _batches(data: Any, names: list[str], metadata: dict[bytes, bytes]) -> list[pa.RecordBatch]:
    return table_batches(data.table.select(names).replace_schema_metadata(metadata))


def shards_keep_rows(stream: Any) -> bool:
    """Whether the shards of an `IterableDataset` together hold the rows that it does.

    `take`, `skip`, interleaving and joining by column go by a row's place, which sharding changes.
    """
    steps = [stream._ex_iterable]
    while steps:
        step = steps.pop()
        if any(word in type(step).__name__ for word in _STEPS_BY_PLACE):
            return False
        steps += [step.ex_iterable] if hasattr(step, "ex_iterable") else []
        steps += getattr(step, "ex_iterables", [])
    return True

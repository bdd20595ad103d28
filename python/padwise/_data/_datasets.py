"""Reads Hugging Face datasets. The only module that uses private parts of `datasets`."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from padwise._data._source import Fragment, table_batches
from padwise._errors import DataError
from padwise._schema import _columns
from padwise._util import Integers, _instances

#: After these steps of an `IterableDataset`, its shards together hold the rows that it does.
#: Others, such as `take`, `repeat` and interleaving, go by a row's place, which sharding changes.
_PLAIN_STEPS = re.compile(
    r"(ShuffledDataSources)?(Arrow)?ExamplesIterable|SelectColumnsIterable"
    r"|(RebatchedArrow|Mapped|Filtered|Formatted|Typed|VerticallyConcatenatedMultiSources)"
    r"ExamplesIterable"
)
#: So they do after these, but only shards that are read together get mixed.
_MIXING_STEPS = re.compile(r"(BufferShuffled|InterleavedShards)ExamplesIterable")
_UNSPLIT_IN_VERSION_1 = re.compile(r".*(Take|Skip|Step|Cycling|Horizontally).*")


def is_a(value: object, class_name: str) -> bool:
    """Whether `value` is a `datasets.<class_name>`, without importing the package."""
    return _instances.is_a(value, "datasets", class_name)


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


def shards_to_read(stream: Any, shares: int, version: int) -> int:
    """Into how many shards to cut an `IterableDataset` that is read in `shares` shares."""
    steps = list(_steps(stream._ex_iterable))
    names = [type(step).__name__ for step in steps]
    if shares == 1:
        return 1
    if version == 1:
        return 1 if any(map(_UNSPLIT_IN_VERSION_1.fullmatch, names)) else int(stream.num_shards)
    unusual = [name for name in names if not _PLAIN_STEPS.fullmatch(name)]
    if any(map(_maps_by_place, steps)) or not all(map(_MIXING_STEPS.fullmatch, unusual)):
        return 1
    # No share then lies across two, so each is mixed as a whole.
    return math.gcd(stream.num_shards, shares) if unusual else int(stream.num_shards)


def _steps(step: Any) -> Iterator[Any]:
    yield step
    for inner in (
        [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
    ):
        yield from _steps(inner)


def _maps_by_place(step: Any) -> bool:
    return any(getattr(step, option, False) for option in ("with_indices", "drop_last_batch"))


def is_unseeded(stream: Any) -> bool:
    """Without a seed, NumPy draws 128 bits, which is more than anyone gives."""
    generators = (getattr(step, "generator", None) for step in _steps(stream._ex_iterable))
    seeds = (getattr(it.bit_generator.seed_seq, "entropy", 0) for it in generators if it)
    return any(isinstance(seed, int) and seed >= 2**64 for seed in seeds)


def shares_made(stream: Any) -> int | None:
    """The `world_size` of `split_dataset_by_node`, if that was applied."""
    return getattr(stream._distributed, "world_size", None)

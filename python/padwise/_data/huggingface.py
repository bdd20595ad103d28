"""Reads Hugging Face datasets. No other module uses private parts of `datasets`."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from padwise._data.fragment import Fragment, Origin, table_batches
from padwise._errors import DataError
from padwise._files.manifest import MANIFEST
from padwise._schema.choosing import columns_to_read, with_boundaries
from padwise._schema.notes import merged_metadata
from padwise._util import Integers, optional
from padwise._util.pickling import Pickled

#: The steps of an `IterableDataset` that are safe to shard: the shards together yield the same rows
#: as the whole. Other steps, such as `take`, `repeat` and interleaving, depend on a row's position,
#: which sharding changes.
_PLAIN_STEPS = re.compile(
    r"(ShuffledDataSources)?(Arrow)?ExamplesIterable|SelectColumnsIterable"
    r"|(RebatchedArrow|Mapped|Filtered|Formatted|Typed|VerticallyConcatenatedMultiSources)"
    r"ExamplesIterable"
)
#: These steps also yield the same rows when sharded, but they mix rows only among the shards that
#: are read together.
_MIXING_STEPS = re.compile(r"(BufferShuffled|InterleavedShards)ExamplesIterable")
_CUTTING_STEPS = re.compile(r"(Take|Skip)ExamplesIterable")


def is_a(value: object, class_name: str) -> bool:
    """Returns whether `value` is a `datasets.<class_name>`, without importing the package."""
    return optional.is_a(value, "datasets", class_name)


def choose_split(splits: Any, split: str | None) -> Any:
    """Returns one split of a `DatasetDict`. `split` may be None if there is only one."""
    if split is None and len(splits) == 1:
        return next(iter(splits.values()))
    if split not in splits:
        problem = "there are several splits" if split is None else f"there is no split {split!r}"
        raise DataError(f"{problem}; choose one of {', '.join(map(repr, splits))} with split=")
    return splits[split]


def open_dataset(dataset: Any, columns: Sequence[str] | None) -> tuple[Fragment, Integers | None]:
    """Returns the table of a `datasets.Dataset` as a fragment, and the order of its rows.

    The order lists the rows that `shuffle`, `filter` or `select` left. It is None if the dataset is
    the whole table in its stored order.
    """
    form = dataset.format
    if form["type"] == "custom":
        raise DataError(
            "the dataset has a transform, which runs on Python rows and would be skipped; "
            "apply it with .map(), or remove it with .with_format(None)"
        )
    if columns is None:
        columns = columns_to_read(dataset.data.schema, None)
        if not form["output_all_columns"]:
            columns = [name for name in columns if name in form["columns"]]
    names = columns_to_read(dataset.data.schema, columns)
    origin = TableOrigin(dataset.data, names, _metadata_with_notes(dataset))
    fragment = Fragment(origin.read(), origin=origin if dataset.cache_files else None)
    if dataset._indices is None:
        return fragment, None
    return fragment, dataset._indices.column(0).to_numpy().astype(np.int64)


def _metadata_with_notes(dataset: Any) -> dict[bytes, bytes]:
    """Returns the metadata of the dataset's schema, with the notes of the files that padwise saved.

    `datasets` drops all metadata but its own when it opens a folder. The shards of a folder share
    their notes, so only one of them is read.
    """
    files = {os.path.dirname(file["filename"]): file["filename"] for file in dataset.cache_files}
    stored = []
    for folder, name in files.items():
        if os.path.exists(os.path.join(folder, MANIFEST)):
            with pa.memory_map(name) as file:
                stored.append(pa.ipc.open_stream(file).schema)
    notes = merged_metadata(stored, "two parts of the dataset") if stored else {}
    return {**dataset.features.arrow_schema.metadata, **notes}


@dataclass(frozen=True)
class TableOrigin(Origin):
    """A memory-mapped `datasets` table, which pickles as its path and the steps applied to it."""

    _pickled = Pickled("table origin", "data", "names", "metadata")

    data: Any
    names: list[str]
    metadata: dict[bytes, bytes]

    def read(self) -> Sequence[pa.RecordBatch]:
        table = self.data.table.select(self.names)
        return table_batches(table.replace_schema_metadata(self.metadata))


def shards_to_read(stream: Any, shares: int) -> int:
    """Returns the number of shards to cut an `IterableDataset` into for `shares` shares.

    The number is 1 if sharding could change which rows the dataset yields.
    """
    if shares == 1:
        return 1
    steps = list(steps_of(stream))
    names = [type(step).__name__ for step in steps]
    unusual = [name for name in names if not _PLAIN_STEPS.fullmatch(name)]
    if any(map(_maps_by_position, steps)) or not all(map(_MIXING_STEPS.fullmatch, unusual)):
        return 1
    # With a step that mixes rows, the number of shards must divide the number of shares. No share
    # then spans two shards, so each share is mixed as a whole.
    return math.gcd(stream.num_shards, shares) if unusual else int(stream.num_shards)


def steps_of(stream: Any) -> Iterator[Any]:
    """Yields the steps that an `IterableDataset` is made of, the last one first."""
    return _steps(stream._ex_iterable)


def _steps(step: Any) -> Iterator[Any]:
    yield step
    for inner in (
        [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
    ):
        yield from _steps(inner)


def _maps_by_position(step: Any) -> bool:
    """Returns whether a step is a `map` or `filter` whose result depends on a row's position."""
    return any(getattr(step, option, False) for option in ("with_indices", "drop_last_batch"))


def splits_by_position(stream: Any) -> bool:
    """Returns whether an `IterableDataset` would choose other rows if it were read in another way.

    That is so for `shuffle(seed).skip(100)`, where another epoch skips other rows. It is not so for
    `skip(100).shuffle(seed)`, since `datasets` keeps the order of the shards below a `skip`.
    """
    for step in steps_of(stream):
        name, below = type(step).__name__, list(_steps(step))
        if _CUTTING_STEPS.fullmatch(name):
            moves = (hasattr(inner, "generator") for inner in below)
        elif name.startswith("Filtered"):
            moves = (getattr(inner, "with_indices", False) for inner in below)
        elif name.startswith("VerticallyConcatenated"):
            # To shuffle the shards, it applies a fraction of each `take` or `skip` to each shard.
            moves = (bool(_CUTTING_STEPS.fullmatch(type(inner).__name__)) for inner in below)
        else:
            continue
        if any(moves):
            return True
    return False


def tables(
    stream: Any, columns: Sequence[str] | None, rows: int, epoch: int, is_split: bool
) -> Iterator[pa.Table]:
    """Yields an `IterableDataset` in tables of `rows` rows, which hold at least `columns`.

    A shuffle orders Arrow tables otherwise than Python rows. So if `is_split`, the dataset is read
    in the form in which the user's own loop would read it.
    """
    if not is_split and columns is not None and set(columns) <= set(stream.column_names or ()):
        stream = stream.select_columns(with_boundaries(stream.column_names, columns))
    is_formatted = stream._formatting is not None
    is_arrow = stream._ex_iterable.iter_arrow and (is_formatted or not is_split)
    stream = stream.with_format("arrow") if is_arrow else _unformatted(stream)
    stream.set_epoch(epoch)
    for batch in stream.iter(rows):
        yield batch if is_arrow else _table_of(batch, stream.features)


def _unformatted(stream: Any) -> Any:
    """Returns a copy without a format. `with_format(None)` sets one that prefers Arrow tables."""
    stream = stream.with_format(None)
    stream._formatting = None
    return stream


def _table_of(batch: dict[str, list[Any]], features: Any) -> pa.Table:
    """Converts a batch as a whole. `datasets` would give each row a type of its own, and fail."""
    from datasets.features.features import cast_to_python_objects
    from datasets.table import cast_table_to_features

    if features is not None:
        rows = len(next(iter(batch.values())))
        batch = {name: batch.get(name, [None] * rows) for name in features} | batch
    table = pa.table(
        {
            name: [cast_to_python_objects(cell, only_1d_for_numpy=True) for cell in cells]
            for name, cells in batch.items()
        }
    )
    return table if features is None else cast_table_to_features(table, features)


def is_unseeded(stream: Any) -> bool:
    """Returns whether an `IterableDataset` has a random step that was given no seed.

    Without a seed, NumPy draws 128 bits of entropy. Seeds that people pass are far smaller, so a
    seed of 2**64 or more is taken to be a drawn one.
    """
    generators = (getattr(step, "generator", None) for step in steps_of(stream))
    seeds = (getattr(rng.bit_generator.seed_seq, "entropy", 0) for rng in generators if rng)
    return any(isinstance(seed, int) and seed >= 2**64 for seed in seeds)


def shares_made(stream: Any) -> int | None:
    """Returns the `world_size` given to `split_dataset_by_node`, or None if it was not applied."""
    return getattr(stream._distributed, "world_size", None)

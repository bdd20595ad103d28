"""Opens what was given to `Stream` as shards: files, a dataset, a function or an iterable."""

import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

import numpy as np
import pyarrow as pa

from padwise import _files
from padwise._data import cache, huggingface
from padwise._data.checksums import view_checksum
from padwise._data.dataset import with_views
from padwise._data.inputs import (
    arrow_batches,
    is_lazy_frame,
    is_one_batch,
    lazy_columns,
    open_source,
)
from padwise._data.map import owned
from padwise._data.view import CACHED_BATCH_BYTES, View
from padwise._schema.names import check_function_gave_batch
from padwise._stream.files import ShardedFiles
from padwise._stream.node import name_of
from padwise._stream.policy import Policy
from padwise._stream.shards import Layout, Request, Shard, Sharded, ShardPart
from padwise._util.optional import require_version
from padwise._util.pickling import Pickled
from padwise._util.threads import ThreadGroup

_PARTS_A_DATASET = 1024
#: A rank reads at least this many rows of a dataset, or else all of it.
_LEAST_ROWS = 1 << 16
#: What a source function returns may be one of these classes of `datasets`.
_DATASETS = ("Dataset", "DatasetDict", "IterableDataset")
#: A lazy result of a source function is computed this many rows at a time.
_LAZY_ROWS = 4096

# The generators and readers that source functions have returned. A function that returns one of
# them again is refused, because an earlier pass has consumed its rows.
_begun: weakref.WeakSet[Any] = weakref.WeakSet()


def open_shards(
    source: Any,
    columns: Sequence[str] | None,
    batch_size: int,
    storage_options: Mapping[str, Any] | None,
    retries: int,
    options: _files.ReadOptions,
) -> Sharded:
    """Returns the kind of `Sharded` that reads `source`, as it was given to `Stream`."""
    paths = source if isinstance(source, list | tuple) else [source]
    if not paths:
        raise ValueError("source is an empty list; give at least one path")
    if all(isinstance(path, str | os.PathLike) for path in paths):
        files = _files.find(
            paths, storage_options=storage_options, retries=retries, options=options
        )
        return ShardedFiles(files, columns)
    if options.given():
        raise ValueError("read_options was given, but the source is not a list of files")
    if huggingface.is_a(source, "IterableDataset"):
        require_version("datasets", "a Stream over an IterableDataset")
        return ShardedIterable(source, columns, batch_size)
    _refuse_splits(source)
    if callable(source):
        return ShardedFunction(source, columns)
    if isinstance(source, Iterator | pa.RecordBatchReader):
        raise TypeError("source can be read only once; pass a function that makes it")
    return ShardedView(open_source(with_views(source), columns, None), batch_size)


def _refuse_splits(source: Any) -> None:
    if huggingface.is_a(source, "IterableDatasetDict") or (
        huggingface.is_a(source, "DatasetDict") and len(source) > 1
    ):
        raise ValueError(f"source has the splits {list(source)}; pass one of them")


@dataclass(frozen=True)
class ShardedView(Sharded):
    _pickled = Pickled("streamed view", "view", "batch_size")
    has_cheap_stamp = False

    view: View
    batch_size: int

    def shards(self, request: Request) -> list[Shard]:
        return [Shard(len(self.view), self._parts, request.by_rows)]

    def layout(self, threads: ThreadGroup, by_rows: bool) -> Layout:
        return Layout([Shard.of(part.size, part) for part in self._parts()], _LEAST_ROWS)

    def _parts(self) -> list[ShardPart]:
        rows = range(len(self.view))
        step = self.batch_size * (1 + len(rows) // (self.batch_size * _PARTS_A_DATASET))
        spans = (rows[start : start + step] for start in rows[::step])
        return [
            ShardPart(
                "the dataset", span.start, len(span), functools.partial(self._read, span), len(span)
            )
            for span in spans
        ]

    def _read(self, span: range) -> Iterator[pa.RecordBatch]:
        for start in span[:: self.batch_size]:
            yield self.view.take(np.arange(start, min(start + self.batch_size, span.stop)))

    def identity(self, policy: Policy) -> str:
        return view_checksum(self.view, policy.read_row)

    def stamp(self) -> object:
        return cache.stamp(self.view)


@dataclass(frozen=True)
class ShardedFunction(Sharded):
    _pickled = Pickled("streamed function", "function", "columns")

    function: Callable[[], Iterable[Any]]
    columns: Sequence[str] | None

    def shards(self, request: Request) -> list[Shard]:
        return [_whole("the source", self._read)]

    def stamp(self) -> object:
        return name_of(self.function)

    def _read(self) -> Iterator[pa.RecordBatch]:
        result = self.function()
        if isinstance(result, GeneratorType | pa.RecordBatchReader):
            if result in _begun:
                raise ValueError(
                    "the source function returned an iterator that an earlier pass has read from; "
                    "make a new one inside the function"
                )
            _begun.add(result)
        is_whole = is_one_batch(result) or is_lazy_frame(result)
        is_whole = is_whole or any(huggingface.is_a(result, kind) for kind in _DATASETS)
        if not is_whole and (isinstance(result, str) or not _is_iterable(result)):
            raise TypeError(
                f"the source function returned a {type(result).__name__}; return a table, a frame, "
                "a dataset, or an iterable of those. Give paths to Stream itself"
            )
        for item in [result] if is_whole else result:
            yield from self._batches(item)

    def _batches(self, data: Any) -> Iterator[pa.RecordBatch]:
        """Yields the rows of one thing that the function gave, a little at a time if it is lazy."""
        columns = self.columns
        _refuse_splits(data)
        if is_lazy_frame(data) and hasattr(data, "collect_batches"):
            for frame in lazy_columns(data, columns).collect_batches(chunk_size=_LAZY_ROWS):
                yield from arrow_batches(frame.rechunk(), columns)
        elif huggingface.is_a(data, "IterableDataset"):
            require_version("datasets", "a Stream over an IterableDataset")
            for table in huggingface.tables(data, columns, _LAZY_ROWS, data.epoch, is_split=True):
                yield from arrow_batches(table, columns)
        elif any(huggingface.is_a(data, kind) for kind in _DATASETS):
            yield from open_source(data, columns, None).batches(CACHED_BATCH_BYTES)
        else:
            batches = arrow_batches(owned(data), columns)
            if isinstance(data, Mapping):
                check_function_gave_batch(batches[0].schema)
            yield from batches

    def identity(self, policy: Policy) -> str:
        return "a function"


@dataclass(frozen=True)
class ShardedIterable(Sharded):
    _pickled = Pickled("streamed iterable", "data", "columns", "batch_size")

    data: Any
    columns: Sequence[str] | None
    batch_size: int

    def shards(self, request: Request) -> list[Shard]:
        count = request.policy.iterable_shards(self.data, request.shares)
        return [
            _whole(
                f"shard {index} of the dataset" if count > 1 else "the dataset",
                functools.partial(self._read, count, index, request),
            )
            for index in range(count)
        ]

    def _read(self, count: int, index: int, request: Request) -> Iterator[pa.RecordBatch]:
        data = self.data.shard(count, index) if count > 1 else self.data
        is_split = request.policy.keeps_splits and huggingface.splits_by_position(data)
        epoch = self.data.epoch + (0 if is_split else request.epoch)
        for table in huggingface.tables(data, self.columns, self.batch_size, epoch, is_split):
            yield from arrow_batches(table, self.columns)

    def identity(self, policy: Policy) -> str:
        return f"an IterableDataset of {self.data.num_shards} shards, {self.data.column_names!a}"

    def shares_made(self) -> int | None:
        return huggingface.shares_made(self.data)

    def is_unseeded(self) -> bool:
        return huggingface.is_unseeded(self.data)


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def _whole(name: str, read: Callable[[], Iterable[pa.RecordBatch]]) -> Shard:
    """Returns a shard of unknown size that has a single part."""
    return Shard.of(1, ShardPart(name, 0, 1, read))

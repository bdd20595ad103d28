"""Whatever a stream can read, in one shape: shards of known size, which can list their parts."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import GeneratorType
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from padwise import _files
from padwise._data import _datasets, _inputs
from padwise._data._checksums import checksum, view_checksum
from padwise._data._dataset import with_views
from padwise._data._view import View
from padwise._schema import _columns
from padwise._util._messages import Warnings

_PARTS_A_DATASET = 1024
_SAMPLE_BYTES = 4096

# The generators and readers that function sources have returned.
_begun: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True)
class ShardPart:
    """Rows that can be read without the others, the same each time."""

    name: str
    first_row: int
    size: int
    """In rows or in bytes: it is only compared with the other parts of its shard."""
    read: Callable[[], Iterable[pa.RecordBatch]]


@dataclass(frozen=True)
class Shard:
    """A file, or what stands for one. Listing its parts may be slow, so it is left until needed."""

    size: int
    parts: Callable[[], Sequence[ShardPart]]


class Sharded(Protocol):
    def shards(self, shares: int, epoch: int, cancelled: threading.Event) -> list[Shard]:
        """The same for each of the `shares`. `epoch` is 0 unless the stream is shuffled."""

    def identity(self) -> str:
        """Tells this source from others, as far as that is cheap, wherever it is stored."""


def open_shards(
    source: Any,
    columns: Sequence[str] | None,
    batch_size: int,
    storage_options: Mapping[str, Any] | None,
    retries: int,
) -> Sharded:
    paths = source if isinstance(source, list | tuple) else [source]
    if not paths:
        raise ValueError("source is an empty list; give at least one path")
    if all(isinstance(path, str | os.PathLike) for path in paths):
        files = _files.find(paths, storage_options=storage_options, retries=retries)
        _files.warn_of_lost_boundaries(files, columns)
        return ShardedFiles(files, columns, retries)
    if _datasets.is_a(source, "IterableDataset"):
        _columns.warn_of_lost_boundaries(source.column_names or (), columns)
        return ShardedIterable(source, columns, batch_size)
    if _datasets.is_a(source, "IterableDatasetDict") or (
        _datasets.is_a(source, "DatasetDict") and len(source) > 1
    ):
        raise ValueError(f"source has the splits {list(source)}; pass one of them")
    if callable(source):
        return ShardedFunction(source, columns)
    if isinstance(source, Iterator | pa.RecordBatchReader):
        raise TypeError("source can be read only once; pass a function that makes it")
    return ShardedView(_inputs.open_source(with_views(source), columns, None), batch_size)


@dataclass(frozen=True)
class ShardedFiles:
    files: list[_files.File]
    columns: Sequence[str] | None
    retries: int

    def shards(self, shares: int, epoch: int, cancelled: threading.Event) -> list[Shard]:
        return [Shard(f.size, functools.partial(self._parts, f, cancelled)) for f in self.files]

    def _parts(self, file: _files.File, cancelled: threading.Event) -> list[ShardPart]:
        parts = _files.parts(file, self.columns, retries=self.retries, cancelled=cancelled)
        return [
            ShardPart(
                file.name if part.first_row is not None else f"part {at} of {file.name}",
                part.first_row or 0,
                part.size if part.rows is None else part.rows,
                functools.partial(self._read, part, cancelled),
            )
            for at, part in enumerate(parts)
        ]

    def _read(self, part: _files.Part, cancelled: threading.Event) -> Iterator[pa.RecordBatch]:
        return _files.read_part(part, self.columns, retries=self.retries, cancelled=cancelled)

    def identity(self) -> str:
        listing = ascii([(os.path.basename(f.name.partition("?")[0]), f.size) for f in self.files])
        # Shards of packed rows can agree in every name and size.
        samples = b"".join(_sample(f) for f in (self.files[0], self.files[-1]) if f.is_local)
        # A file that can only be read whole has other parts, so a place in it means other rows.
        whole = "" if all(f.seekable for f in self.files) else " without range requests"
        return f"{len(self.files)} files{whole}, {checksum(listing.encode() + samples)}"


def _sample(file: _files.File) -> bytes:
    with open(file.name, "rb") as handle:
        handle.seek(max(0, file.size - _SAMPLE_BYTES) // 2)
        return handle.read(_SAMPLE_BYTES)


@dataclass(frozen=True)
class ShardedView:
    view: View
    batch_size: int

    def shards(self, shares: int, epoch: int, cancelled: threading.Event) -> list[Shard]:
        return [Shard(len(self.view), self._parts)]

    def _parts(self) -> list[ShardPart]:
        rows = range(len(self.view))
        step = self.batch_size * (1 + len(rows) // (self.batch_size * _PARTS_A_DATASET))
        spans = (rows[start : start + step] for start in rows[::step])
        return [
            ShardPart("the dataset", span.start, len(span), functools.partial(self._read, span))
            for span in spans
        ]

    def _read(self, span: range) -> Iterator[pa.RecordBatch]:
        for start in span[:: self.batch_size]:
            yield self.view.take(np.arange(start, min(start + self.batch_size, span.stop)))

    def identity(self) -> str:
        return view_checksum(self.view, 1)


@dataclass(frozen=True)
class ShardedFunction:
    function: Callable[[], Iterable[Any]]
    columns: Sequence[str] | None

    def shards(self, shares: int, epoch: int, cancelled: threading.Event) -> list[Shard]:
        return [_whole("the source", self._read)]

    def _read(self) -> Iterator[pa.RecordBatch]:
        result = self.function()
        if isinstance(result, GeneratorType | pa.RecordBatchReader):
            if result in _begun:
                raise ValueError(
                    "the source function returned an iterator that an earlier pass has read from; "
                    "make a new one inside the function"
                )
            _begun.add(result)
        # Iterating over one of these would give its columns.
        is_one = isinstance(result, pa.Table | pa.RecordBatch | Mapping)
        warnings = Warnings()
        for item in [result] if is_one else result:
            with warnings.covering():
                batches = _inputs.arrow_batches(owned(item), self.columns)
            if isinstance(item, Mapping):
                _columns.check_not_row(batches[0].schema)
            yield from batches

    def identity(self) -> str:
        return "a function"


@dataclass(frozen=True)
class ShardedIterable:
    data: Any
    columns: Sequence[str] | None
    batch_size: int

    def shards(self, shares: int, epoch: int, cancelled: threading.Event) -> list[Shard]:
        is_split = shares > 1 and _datasets.shards_keep_rows(self.data)
        count = self.data.num_shards if is_split else 1
        return [
            _whole(
                f"shard {index} of the dataset" if count > 1 else "the dataset",
                functools.partial(self._read, count, index, epoch),
            )
            for index in range(count)
        ]

    def _read(self, count: int, index: int, epoch: int) -> Iterator[pa.RecordBatch]:
        data = self.data.shard(count, index) if count > 1 else self.data
        if self.columns is not None and set(self.columns) <= set(data.column_names or ()):
            data = data.select_columns(list(self.columns))
        data = data.with_format("arrow")
        data.set_epoch(self.data.epoch + epoch)
        warnings = Warnings()
        for table in data.iter(self.batch_size):
            with warnings.covering():
                batches = _inputs.arrow_batches(table, self.columns)
            yield from batches

    def identity(self) -> str:
        return f"an IterableDataset of {self.data.num_shards} shards, {self.data.column_names!a}"


def _whole(name: str, read: Callable[[], Iterable[pa.RecordBatch]]) -> Shard:
    return Shard(1, lambda: [ShardPart(name, 0, 1, read)])


def owned(data: Any) -> Any:
    """Copies the arrays and tensors in a mapping, which their maker may fill again while they wait.

    Arrow would share their memory.
    """
    if isinstance(data, Mapping):
        return {name: owned(cells) for name, cells in data.items()}
    if isinstance(data, np.ndarray):
        return data.copy()
    return data.detach().clone() if hasattr(data, "detach") else data

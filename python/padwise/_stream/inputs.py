"""One interface to all that a stream can read: shards of known size that can list their parts."""

import functools
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import GeneratorType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from padwise import _files
from padwise._data import huggingface
from padwise._data.checksums import checksum, view_checksum
from padwise._data.dataset import with_views
from padwise._data.inputs import arrow_batches, is_one_batch, open_source
from padwise._data.view import View
from padwise._errors import DataError
from padwise._schema.names import check_not_row, with_boundaries
from padwise._stream.policy import Policy
from padwise._util.optional import require_version
from padwise._util.pickling import Picklable, Pickled
from padwise._util.threads import Prefetcher, ThreadGroup
from padwise._util.trees import map_columns

_PARTS_A_DATASET = 1024
_SAMPLE_BYTES = 4096
_FILES_COUNTED_AT_ONCE = 16

# The generators and readers that source functions have returned. A function that returns one of
# them again is refused, because an earlier pass has consumed its rows.
_begun: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True)
class ShardPart:
    """Consecutive rows of a shard that can be read alone, and are the same at each read."""

    name: str
    first_row: int
    #: The size in rows or in bytes. It is only compared with the other parts of the same shard.
    size: int
    read: Callable[[], Iterable[pa.RecordBatch]]
    rows: int | None = None


@dataclass(frozen=True)
class Shard:
    """A file, or what stands for one. Listing its parts may be slow, so that is done on demand."""

    size: int
    parts: Callable[[], Sequence[ShardPart]]
    #: Whether the sizes of the shard and of its parts count rows, so that shares can be cut at
    #: exact rows.
    is_counted: bool = False


class Request(NamedTuple):
    """What a source needs to know about a pass in order to list its shards."""

    threads: ThreadGroup
    shares: int
    #: The epoch of the pass if the stream is shuffled, and otherwise 0.
    epoch: int
    by_rows: bool
    policy: Policy


class Sharded(Picklable, ABC):
    """The input of a stream, seen as a list of shards."""

    @abstractmethod
    def shards(self, request: Request) -> list[Shard]:
        """Returns all the shards. Every share must get the same list."""

    @abstractmethod
    def identity(self, policy: Policy) -> str:
        """Returns a string that tells this source from others, as far as that is cheap to do.

        The string does not depend on where the data is stored.
        """

    def few_parts(self, enough: int) -> Sequence[_files.Part] | None:
        """Returns the parts of the source's files if there are fewer than `enough`, or else None.

        A source without files returns None too.
        """
        return None

    def shares_made(self) -> int | None:
        """Returns into how many shares the data has been split by rank already, if it has."""
        return None

    def is_unseeded(self) -> bool:
        """Returns whether the source has a random order that each process draws for itself."""
        return False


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
    if huggingface.is_a(source, "IterableDatasetDict") or (
        huggingface.is_a(source, "DatasetDict") and len(source) > 1
    ):
        raise ValueError(f"source has the splits {list(source)}; pass one of them")
    if callable(source):
        return ShardedFunction(source, columns)
    if isinstance(source, Iterator | pa.RecordBatchReader):
        raise TypeError("source can be read only once; pass a function that makes it")
    return ShardedView(open_source(with_views(source), columns, None), batch_size)


@dataclass(frozen=True)
class ShardedFiles(Sharded):
    _pickled = Pickled("streamed files", "files", "columns")

    files: list[_files.File]
    columns: Sequence[str] | None

    def shards(self, request: Request) -> list[Shard]:
        cancelled = request.threads.cancelled
        counts = self._row_counts(request.threads) if request.by_rows else None
        is_counted = counts is not None
        return [
            Shard(size, functools.partial(self._parts, file, is_counted, cancelled), is_counted)
            for file, size in zip(
                self.files, counts or [f.whole_size for f in self.files], strict=True
            )
        ]

    def _row_counts(self, threads: ThreadGroup) -> list[int] | None:
        """Returns the number of rows in each file, or None unless every file states it.

        The result is cached, so that the files are not asked again in every pass.
        """

        def count(file: _files.File) -> int | None:
            if file.rows is not None:
                return file.rows
            rows = [part.rows for part in self._listed(file, True, threads.cancelled)]
            return None if None in rows else sum(filter(None, rows))

        if "_counts" not in vars(self):
            counts = [count(self.files[0])]
            if None not in counts:
                others, most = (file for file in self.files[1:]), _FILES_COUNTED_AT_ONCE
                counts += Prefetcher(threads, others, count, limit=4 * most, threads=most)
            vars(self)["_counts"] = None if None in counts else counts
        return vars(self)["_counts"]  # type: ignore[no-any-return]

    def _listed(
        self, file: _files.File, count_rows: bool, cancelled: threading.Event
    ) -> list[_files.Part]:
        list_parts = _files.counted_parts if count_rows else _files.parts
        return list_parts(file, self.columns, cancelled=cancelled)

    def _parts(
        self, file: _files.File, is_counted: bool, cancelled: threading.Event
    ) -> list[ShardPart]:
        return [
            ShardPart(
                file.name if part.first_row is not None else f"part {at} of {file.name}",
                part.first_row or 0,
                part.size if part.rows is None else part.rows,
                functools.partial(self._read, part, cancelled),
                part.rows,
            )
            for at, part in enumerate(self._listed(file, is_counted, cancelled))
        ]

    def few_parts(self, enough: int) -> Sequence[_files.Part] | None:
        if "_few_parts" not in vars(self):
            parts: list[_files.Part] = []
            try:
                for file in self.files if len(self.files) < enough else ():
                    parts += _files.counted_parts(replace(file, retries=0), self.columns)
                    if len(parts) >= enough:
                        break
            except (DataError, OSError):  # Reading the rows will report the error.
                return None
            vars(self)["_few_parts"] = parts if 0 < len(parts) < enough else None
        return vars(self)["_few_parts"]  # type: ignore[no-any-return]

    def _read(self, part: _files.Part, cancelled: threading.Event) -> Iterator[pa.RecordBatch]:
        return _files.read_part(part, self.columns, cancelled=cancelled, copies=True)

    def identity(self, policy: Policy) -> str:
        listing = ascii([(os.path.basename(f.name.partition("?")[0]), f.size) for f in self.files])
        # Files of packed rows can agree in every name and size, so some content is compared too.
        samples = b"".join(_sample(f) for f in (self.files[0], self.files[-1]) if f.is_local)
        # A file that can only be read whole is divided into different parts, so the same cursor
        # would point at other rows.
        whole = "" if all(f.seekable for f in self.files) else " without range requests"
        options = self.files[0].options.given() or ""
        return f"{len(self.files)} files{whole}{options}, {checksum(listing.encode() + samples)}"


def _sample(file: _files.File) -> bytes:
    """Returns a few bytes from the middle of a local file."""
    with open(file.name, "rb") as handle:
        handle.seek(max(0, file.size - _SAMPLE_BYTES) // 2)
        return handle.read(_SAMPLE_BYTES)


@dataclass(frozen=True)
class ShardedView(Sharded):
    _pickled = Pickled("streamed view", "view", "batch_size")

    view: View
    batch_size: int

    def shards(self, request: Request) -> list[Shard]:
        return [Shard(len(self.view), self._parts, request.by_rows)]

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


@dataclass(frozen=True)
class ShardedFunction(Sharded):
    _pickled = Pickled("streamed function", "function", "columns")

    function: Callable[[], Iterable[Any]]
    columns: Sequence[str] | None

    def shards(self, request: Request) -> list[Shard]:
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
        for item in [result] if is_one_batch(result) else result:
            batches = arrow_batches(owned(item), self.columns)
            if isinstance(item, Mapping):
                check_not_row(batches[0].schema)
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
                functools.partial(self._read, count, index, request.epoch),
            )
            for index in range(count)
        ]

    def _read(self, count: int, index: int, epoch: int) -> Iterator[pa.RecordBatch]:
        data = self.data.shard(count, index) if count > 1 else self.data
        if self.columns is not None and set(self.columns) <= set(data.column_names or ()):
            data = data.select_columns(with_boundaries(data.column_names, self.columns))
        data = data.with_format("arrow")
        data.set_epoch(self.data.epoch + epoch)
        for table in data.iter(self.batch_size):
            yield from arrow_batches(table, self.columns)

    def identity(self, policy: Policy) -> str:
        return f"an IterableDataset of {self.data.num_shards} shards, {self.data.column_names!a}"

    def shares_made(self) -> int | None:
        return huggingface.shares_made(self.data)

    def is_unseeded(self) -> bool:
        return huggingface.is_unseeded(self.data)


def _whole(name: str, read: Callable[[], Iterable[pa.RecordBatch]]) -> Shard:
    """Returns a shard of unknown size that has a single part."""
    return Shard(1, lambda: [ShardPart(name, 0, 1, read)])


def owned(data: Any) -> Any:
    """Returns `data` with copies of the arrays and tensors in its mappings.

    Arrow would share their memory, and the code that made them may fill them again while the rows
    wait to be used.
    """
    return map_columns(_copied, data)


def _copied(cells: Any) -> Any:
    if isinstance(cells, np.ndarray):
        return cells.copy()
    return cells.detach().clone() if hasattr(cells, "detach") else cells

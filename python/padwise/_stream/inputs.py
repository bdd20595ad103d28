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
from padwise._data import cache, huggingface
from padwise._data.checksums import checksum, view_checksum
from padwise._data.dataset import with_views
from padwise._data.fragment import Fragment
from padwise._data.inputs import (
    arrow_batches,
    is_lazy_frame,
    is_one_batch,
    lazy_columns,
    open_source,
)
from padwise._data.map import owned
from padwise._data.source import Source
from padwise._data.source_view import SourceView
from padwise._data.view import CACHED_BATCH_BYTES, View
from padwise._schema.names import check_not_row
from padwise._stream.node import name_of
from padwise._stream.policy import Policy
from padwise._stream.shards import Layout, Shard, ShardPart
from padwise._util import Integers
from padwise._util.optional import require_version
from padwise._util.pickling import Picklable, Pickled
from padwise._util.threads import Prefetcher, ThreadGroup

_PARTS_A_DATASET = 1024
_SAMPLE_BYTES = 4096
_FILES_OPENED_AT_ONCE = 16
#: What a source function returns may be one of these classes of `datasets`.
_DATASETS = ("Dataset", "DatasetDict", "IterableDataset")
#: A lazy result of a source function is computed this many rows at a time.
_LAZY_ROWS = 4096

# A rank reads at least this much of its files or of a dataset, or else all of it.
_LEAST_BYTES = 32 << 20
_LEAST_ROWS = 1 << 16
# Of files that can neither be cut nor state their rows, a rank reads at least this much, or all.
_LEAST_OPAQUE_BYTES = 128 << 20
# The number of rows in B bytes varies by the fraction sqrt(variance / mean / B) of itself, going by
# the rows' sizes. With B at this multiple of variance / mean, that is about half a percent.
_BYTES_A_DISPERSION = 1 << 15
_PLACES_SAMPLED = 16
_BYTES_A_PLACE = 1 << 18
# A file is opened to see where it can be cut if it is at least one in this many of all bytes.
_MOST_FILES_CUT = 2048
_FORMATS_OF_LINES = ("json lines", "text")

# The generators and readers that source functions have returned. A function that returns one of
# them again is refused, because an earlier pass has consumed its rows.
_begun: weakref.WeakSet[Any] = weakref.WeakSet()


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

    #: Whether `stamp` reads no rows.
    has_cheap_stamp = True

    @abstractmethod
    def shards(self, request: Request) -> list[Shard]:
        """Returns all the shards. Every share must get the same list."""

    @abstractmethod
    def identity(self, policy: Policy) -> str:
        """Returns a string that tells this source from others, as far as that is cheap to do.

        The string does not depend on where the data is stored.
        """

    def stamp(self) -> object:
        """Returns plain data that changes with the source, where `identity` might miss that."""
        return None

    def layout(self, threads: ThreadGroup, by_rows: bool) -> Layout | None:
        """Returns the source as it is spread over shares, or None if its size is unknown.

        With `by_rows`, the sizes count rows if the source states them.
        """
        return None

    def few_parts(self, enough: int, threads: ThreadGroup) -> Sequence[_files.Part] | None:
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
                others, most = (file for file in self.files[1:]), _FILES_OPENED_AT_ONCE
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
        listed = self._listed(file, is_counted, cancelled)
        return [self._part(part, f"part {at}", cancelled) for at, part in enumerate(listed)]

    def _part(self, part: _files.Part, label: str, cancelled: threading.Event) -> ShardPart:
        return ShardPart(
            part.file.name if part.first_row is not None else f"{label} of {part.file.name}",
            part.first_row or 0,
            part.size if part.rows is None else part.rows,
            functools.partial(self._read, part, cancelled),
            part.rows,
        )

    def _cut(self, like: _files.Part, cancelled: threading.Event, span: range) -> ShardPart:
        part = replace(like, size=len(span), first_row=None if span.start else 0, span=span)
        return self._part(part, f"the lines from byte {span.start}", cancelled)

    def layout(self, threads: ThreadGroup, by_rows: bool) -> Layout:
        cancelled, shards = threads.cancelled, []
        counts = self._row_counts(threads) if by_rows else None
        stored, large = (
            [file.whole_size for file in self.files],
            self._parts_of_large_files(threads),
        )
        for file, size, listed in zip(self.files, counts or stored, large, strict=True):
            parts = functools.partial(self._parts, file, False, cancelled)
            if len(listed) < 2:
                shards.append(Shard(size, parts))
            elif listed[0].format in _FORMATS_OF_LINES:
                cut = functools.partial(self._cut, listed[0], cancelled)
                shards.append(Shard(file.size, parts, cut=cut))
            else:
                for at, part in enumerate(listed):
                    own = self._part(part, f"part {at}", cancelled)
                    shards.append(Shard.of(own.size if counts else part.size, own))
        if counts:
            return Layout(shards, 1 + _LEAST_BYTES * sum(counts) // max(sum(stored), 1))
        if "_least" not in vars(self):
            vars(self)["_least"] = _least_bytes(shards)
        unknown = sum(
            size for size, listed in zip(stored, large, strict=True) if _is_opaque(listed)
        )
        return Layout(shards, max(vars(self)["_least"], min(unknown, _LEAST_OPAQUE_BYTES)))

    def _parts_of_large_files(self, threads: ThreadGroup) -> list[list[_files.Part]]:
        """Returns each file's parts, or none if it is a very small fraction of all bytes."""
        total = sum(file.whole_size for file in self.files)

        def parts(file: _files.File) -> list[_files.Part]:
            is_large = file.whole_size * _MOST_FILES_CUT >= total
            return self._listed(file, True, threads.cancelled) if is_large else []

        if "_large_parts" not in vars(self):
            files, most = (file for file in self.files), min(_FILES_OPENED_AT_ONCE, len(self.files))
            listed = Prefetcher(threads, files, parts, limit=4 * most, threads=most)
            vars(self)["_large_parts"] = list(listed)
        return vars(self)["_large_parts"]  # type: ignore[no-any-return]

    def few_parts(self, enough: int, threads: ThreadGroup) -> Sequence[_files.Part] | None:
        if "_few_parts" not in vars(self):
            parts: list[_files.Part] = []
            for file in self.files if len(self.files) < enough else ():
                parts += self._listed(file, True, threads.cancelled)
                if len(parts) >= enough:
                    break
            vars(self)["_few_parts"] = parts if 0 < len(parts) < enough else None
        return vars(self)["_few_parts"]  # type: ignore[no-any-return]

    def _read(self, part: _files.Part, cancelled: threading.Event) -> Iterator[pa.RecordBatch]:
        return _files.read_part(part, self.columns, cancelled=cancelled, copies=True)

    @property
    def has_cheap_stamp(self) -> bool:  # type: ignore[override]
        return all(file.is_local for file in self.files)

    def stamp(self) -> object:
        return [cache.file_stamp(file, may_read=False) for file in self.files]

    def identity(self, policy: Policy) -> str:
        listing = ascii([(os.path.basename(f.name.partition("?")[0]), f.size) for f in self.files])
        # Files of packed rows can agree in every name and size, so some content is compared too.
        samples = b"".join(_sample(f) for f in (self.files[0], self.files[-1]) if f.is_local)
        # A file that can only be read whole is divided into different parts, so the same cursor
        # would point at other rows.
        whole = "" if all(f.seekable for f in self.files) else " without range requests"
        # These two settings only allow a file that is in doubt, and change none of its rows.
        given = self.files[0].options.given().items()
        options = dict(pair for pair in given if pair not in (("skip_rows", 0), ("quoting", True)))
        return (
            f"{len(self.files)} files{whole}{options or ''}, {checksum(listing.encode() + samples)}"
        )


def _is_opaque(parts: Sequence[_files.Part]) -> bool:
    """Returns whether nothing tells how many rows a file of these parts has, nor can it be cut."""
    return len(parts) < 2 and all(part.rows is None for part in parts)


def _least_bytes(shards: Sequence[Shard]) -> int:
    """Returns how many bytes hold a steady number of rows, going by a sample of files of lines."""
    lines = [(shard.size, shard.cut) for shard in shards if shard.cut]
    ends = np.cumsum([0, *(size for size, _ in lines)])
    if ends[-1] < 2 * _LEAST_BYTES:
        return _LEAST_BYTES
    sampled: list[Integers] = []
    for place in range(_PLACES_SAMPLED):
        point = int(ends[-1]) * place // _PLACES_SAMPLED
        at = int(np.searchsorted(ends, point, "right")) - 1
        (size, cut), start = lines[at], point - int(ends[at])
        sampled += map(row_bytes, cut(range(start, min(start + _BYTES_A_PLACE, size))).read())
    # Stripes even out the differences between places, so only those within a place count. A lone
    # row shows no variance, and is taken to vary by its own size.
    squares = sum(
        len(sizes) * (sizes.var() if len(sizes) > 1 else float(sizes[0]) ** 2) for sizes in sampled
    )
    dispersion = squares / max(sum(int(sizes.sum()) for sizes in sampled), 1)
    return max(_LEAST_BYTES, int(dispersion * _BYTES_A_DISPERSION))


def row_bytes(batch: pa.RecordBatch) -> Integers:
    return SourceView.of(Source([Fragment([batch])])).row_bytes()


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

    has_cheap_stamp = False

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

"""The public `Stream`."""

import copy
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Self

import pyarrow as pa

from padwise import _arguments, _files, _inputs, _native, _save, _schema
from padwise._dataset import Dataset
from padwise._packing import Overflow, PackOptions, PackReport, Strategy
from padwise._source import Piece
from padwise._stream import _reading, _shares, _sources
from padwise._stream._epoch import SharedEpoch
from padwise._stream._pack import Pack
from padwise._stream._reading import Chunk
from padwise._stream._shares import Share
from padwise._stream._shuffle import Shuffle
from padwise._stream._windows import BATCH_BYTES, Opener, Stage, Window
from padwise._threads import Ahead, Crew

# How many places in the source a shuffled stream reads from at once.
_LANES = 8
# What a chunk counts against the look-ahead beyond its rows, so that empty ones are bounded too.
_CHUNK_OVERHEAD = 2048


class Stream:
    """Rows that are read, and transformed, a little ahead of their use.

    Args:
        source: Paths, globs or URLs of Parquet, Arrow or JSON Lines files; a `Dataset`; a
            `datasets.Dataset` or `IterableDataset`; or a function that returns an iterable of
            Arrow batches, the same each time.
        columns: The columns to read. By default, all.
        transform: Takes a `pyarrow.RecordBatch`, and returns Arrow data or a mapping of columns
            with any number of rows.
        batch_size: The most rows that `transform` gets at once.
        num_threads: How many calls of `transform` may run at once.
        lookahead: Reading pauses when this much output is waiting.
        storage_options: Credentials and settings for URLs.
        retries: How many times in a row a failed read is tried again.
    """

    __module__ = "padwise"

    def __init__(
        self,
        source: Any,
        *,
        columns: Iterable[str] | None = None,
        transform: Callable[[pa.RecordBatch], Any] | None = None,
        batch_size: int = 1000,
        num_threads: int = 1,
        lookahead: int | str = "64MB",
        storage_options: Mapping[str, Any] | None = None,
        retries: int = 5,
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function, not {transform!r}")
        if isinstance(source, Stream):
            raise TypeError("to read one Stream with another, pass its method: Stream(s.batches)")
        self._columns = None if columns is None else _arguments.column_names("columns", columns)
        if self._columns == ():
            raise ValueError("columns is empty; name at least one, or leave it out")
        self._transform = transform
        self._batch_size = _arguments.integer("batch_size", batch_size, 1)
        self._num_threads = _arguments.integer("num_threads", num_threads, 1)
        self._lookahead = _files.parse_size(lookahead, "lookahead")
        retries = _arguments.integer("retries", retries)
        self._source = _sources.open_source(
            source, self._columns, self._batch_size, storage_options, retries
        )
        self._stages: tuple[Stage, ...] = ()
        self._epoch = SharedEpoch()

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        # Deriving from torch's IterableDataset would import torch. `isinstance` reads this
        # first, which makes it the last moment to register, whenever torch was imported.
        _register_with_torch()
        return type(self)

    def shuffle(self, seed: int, buffer_size: int = 10_000) -> Self:
        """Reads several files at once, in random order, and mixes each `buffer_size` rows."""
        size = _arguments.integer("buffer_size", buffer_size, 1)
        return self._then(Shuffle(_arguments.random_seed(seed), size))

    def pack(
        self,
        length: int,
        *,
        strategy: Strategy = "best_fit",
        overflow: Overflow = "error",
        separator: int | None = None,
        boundaries: bool | None = None,
        drop_last: bool = False,
        seed: int = 0,
    ) -> Self:
        """As `Dataset.pack`, but "best_fit" chooses among a few hundred packs' documents."""
        options = PackOptions(length, strategy, overflow, separator, boundaries, drop_last, seed)
        return self._then(Pack(options))

    def _then(self, stage: Stage) -> Self:
        stream = copy.copy(self)
        stream._stages = (*self._stages, stage)
        stream._epoch = SharedEpoch(self._epoch.value)
        return stream

    @property
    def report(self) -> PackReport:
        """What packing has kept and dropped so far, in the latest pass in this process."""
        for stage in reversed(self._stages):
            if isinstance(stage, Pack):
                return stage.report
        raise AttributeError("only a stream that pack() made has a report")

    def set_epoch(self, epoch: int) -> None:
        """Chooses the shuffled order of the passes that follow, in running workers too."""
        self._epoch.set(_arguments.integer("epoch", epoch))

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        """Light rows. In a `DataLoader` worker, only that worker's share of them."""
        loading = sys.modules.get("torch.utils.data")
        worker = loading.get_worker_info() if loading else None
        share = Share(worker.id, worker.num_workers) if worker else Share()
        with Crew() as crew:
            for window in self._opener(crew, self._epoch.value, share)(None):
                yield from window.data.__getitems__(range(len(window.data)))

    def batches(self) -> Iterator[pa.RecordBatch]:
        """All the rows. The types of a batch hold those of every batch before it."""
        schemas = _Schemas()
        with Crew() as crew:
            for window in self._opener(crew, self._epoch.value, Share())(None):
                schema = schemas.add("later rows", window.data.schema)
                for batch in window.data._view.batches(BATCH_BYTES):
                    yield _schema.conform(batch, schema)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        format: Literal["arrow", "parquet"] = "arrow",
        max_shard_size: int | str = "500MB",
        num_shards: int | None = None,
        overwrite: bool = False,
        progress: bool = True,
    ) -> None:
        """As `Dataset.save`. With `num_shards`, the rows are written twice, to count them first."""
        _save.save(
            self.batches,
            path,
            schema=None,
            rows=None,
            format=format,
            max_shard_size=max_shard_size,
            num_shards=num_shards,
            overwrite=overwrite,
            progress=progress,
        )

    @property
    def _shuffle(self) -> Shuffle | None:
        """The first shuffle, which also decides the order in which the source is read."""
        return next((stage for stage in self._stages if isinstance(stage, Shuffle)), None)

    def _identity(self) -> dict[str, Any]:
        return {
            "data": self._source.identity(),
            "columns": self._columns and list(self._columns),
            "transform": self._transform is not None,
            "stream_batch_size": self._batch_size,
            "stages": [stage.identity() for stage in self._stages],
        }

    def _opener(self, crew: Crew, epoch: int, share: Share) -> Opener:
        opener: Opener = functools.partial(self._windows, crew, epoch, share)
        for stage in self._stages:
            opener = functools.partial(stage.windows, opener, epoch, share)
        return opener

    def _windows(self, crew: Crew, epoch: int, share: Share, mark: Any) -> Iterator[Window]:
        """The transformed chunks of the source."""
        lanes, rows, seed = 1, self._batch_size, None
        if shuffle := self._shuffle:
            lanes, seed = _LANES, _native.mix([shuffle.seed, epoch])
            rows = min(rows, max(1, shuffle.buffer_size // lanes))  # each buffer sees each lane
        units = self._source.units(share.count, epoch if shuffle else 0, crew.cancelled)
        transformed = Ahead[tuple[Piece, Any]](
            crew,
            _reading.chunks(crew, _shares.routes(units, share, lanes, seed), rows, mark),
            lambda chunk: (self._transformed(chunk), chunk.mark),
            limit=self._lookahead,
            weigh=lambda done: _CHUNK_OVERHEAD + sum(map(_bytes_of, done[0].batches)),
            threads=self._num_threads,
        )
        schemas = _Schemas()
        for piece, own_mark in transformed:
            if piece.rows:
                data = Dataset._from_pieces([piece])
                schemas.add(str(piece.name), data.schema)
                yield Window(data, own_mark)

    def _transformed(self, chunk: Chunk) -> Piece:
        if self._transform is None:
            return Piece([chunk.batch], chunk.name, chunk.first_row)
        last_row = chunk.first_row + len(chunk.batch) - 1
        origin = f"rows {chunk.first_row} to {last_row} of {chunk.name}"
        try:
            batches = _inputs.arrow_batches(_sources.owned(self._transform(chunk.batch)))
        except Exception as error:
            error.add_note(f"while transforming {origin}")
            raise
        if sum(map(len, batches)) == len(chunk.batch):
            return Piece(batches, chunk.name, chunk.first_row)
        return Piece(batches, f"what the transform made of {origin}")


class _Schemas:
    """Widens one schema to hold each that is added, or raises where they disagree."""

    def __init__(self) -> None:
        self._common: pa.Schema | None = None

    def add(self, origin: str, schema: pa.Schema) -> pa.Schema:
        if self._common is None:
            self._common = schema
        elif schema != self._common:
            self._common = _schema.unify([("the rows before", self._common), (origin, schema)])
        return self._common


def _bytes_of(batch: pa.RecordBatch) -> int:
    try:
        return int(batch.nbytes)
    except pa.ArrowException:  # older pyarrow cannot measure a slice of a view type
        return int(batch.get_total_buffer_size())


def _register_with_torch() -> None:
    if base := getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None):
        base.register(Stream)


_register_with_torch()

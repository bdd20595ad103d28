"""The public `Stream`."""

import copy
import multiprocessing.context
import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, Literal, Self, Unpack

import pyarrow as pa

from padwise import _files, _save, _text
from padwise._collate.dispatcher import cannot_dispatch, guard_dispatcher
from padwise._data.map import Function, MapOptions
from padwise._data.packs import Overflow, PackOptions, Strategy
from padwise._data.rows import row_pool
from padwise._data.view import CACHED_BATCH_BYTES, View
from padwise._schema.unify import CommonSchema, conform
from padwise._stream.epoch import SharedEpoch
from padwise._stream.inputs import open_shards
from padwise._stream.map import Map
from padwise._stream.node import Context, Node, Share, ShuffleOptions
from padwise._stream.pack import Pack
from padwise._stream.saving import savable
from padwise._stream.shares import OneShare
from padwise._stream.shuffle import DEFAULT_BYTES, DEFAULT_ROWS, Shuffle
from padwise._stream.source import StreamSource, sources_of
from padwise._stream.tokenize import Tokenize
from padwise._util import arguments
from padwise._util.arguments import parse_size
from padwise._util.optional import (
    ACCELERATE_LOADERS,
    calls_from,
    data_loader_worker,
    initialized_distributed,
    model_parallel_peers,
)
from padwise._util.pickling import Pickled, PublicObject
from padwise._util.threads import ThreadGroup

#: The modules in which a `DataLoader` reads its dataset, or starts a worker to do so.
_DATA_LOADERS = (
    "torch.utils.data.dataloader",
    "torch.utils.data._utils.fetch",
    "torchdata.stateful_dataloader.stateful_dataloader",
)


class Stream(PublicObject):
    """Rows that are read, and transformed, a little ahead of their use.

    Args:
        source: Paths, globs or URLs of Parquet, Arrow, JSON, CSV or text files; a `Dataset`; a
            `datasets.Dataset` or `IterableDataset`; or a function that returns such a
            dataset, a polars `LazyFrame` or an iterable of Arrow batches, the same each time.
        columns: The columns to read. By default, all.
        transform: Takes a `pyarrow.RecordBatch`, and returns Arrow data or a mapping of columns
            with any number of rows.
        batch_size: The most rows that `transform` gets at once.
        num_threads: How many calls of `transform` may run at once.
        lookahead: Reading pauses when this much output is waiting.
        storage_options: Credentials and settings for URLs.
        retries: How many times in a row a failed read is tried again.
        read_options: How to read the files, as for `Dataset`.

    Example:
        >>> with open("corpus.jsonl", "w") as file:
        ...     file.writelines(['{"input_ids": [5, 6]}\\n'] * 8)
        >>> packs = padwise.Stream("*.jsonl").shuffle(seed=0).pack(4)
        >>> [batch["input_ids"].shape for batch in padwise.Loader(packs, batch_size=2)]
        [torch.Size([2, 4]), torch.Size([2, 4])]
    """

    __module__ = "padwise"
    _pickled = Pickled("stream", "_root", "_epoch", "_tallies")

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
        retries: int = _files.RETRIES,
        read_options: Mapping[str, Any] | None = None,
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function, not {transform!r}")
        if isinstance(source, Stream):
            raise TypeError("to read one Stream with another, pass its method: Stream(s.batches)")
        names = None if columns is None else arguments.column_names("columns", columns)
        if names == ():
            raise ValueError("columns is empty; name at least one, or leave it out")
        batch_size = arguments.integer("batch_size", batch_size, 1)
        num_threads = arguments.integer("num_threads", num_threads, 1)
        lookahead = parse_size(lookahead, "lookahead")
        retries = arguments.integer("retries", retries)
        data = open_shards(
            source,
            names,
            batch_size,
            storage_options,
            retries,
            _files.ReadOptions.checked(read_options),
        )
        leaf = StreamSource((), data, names, transform, batch_size, num_threads, lookahead)
        self._root: Node = leaf
        self._epoch = SharedEpoch()
        self._tallies: dict[Node, Any] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        # Deriving from torch's IterableDataset would import torch, so `Stream` is registered as a
        # virtual subclass instead. `isinstance` reads `__class__` first, which makes this the last
        # moment to register, no matter when torch was imported.
        _register_with_torch()
        return type(self)

    def shuffle(self, seed: int, buffer_size: int | None = None) -> Self:
        """Returns a stream that reads several files at once, in random order, and shuffles rows.

        It shuffles `buffer_size` rows at a time. By default that is 10,000 rows, or as many as fit
        in 256 MiB.
        """
        size = arguments.optional_integer("buffer_size", buffer_size, 1)
        limits = (DEFAULT_ROWS, DEFAULT_BYTES) if size is None else (size, None)
        stage = Shuffle((self._root,), ShuffleOptions(arguments.random_seed(seed), *limits))
        return self._derive(stage)

    def shard(self, num_shards: int, index: int) -> Self:
        """Returns one rank's share of the rows, for a `DataLoader`.

        A `Loader` takes its rank's share by itself, so give it the whole stream.
        """
        share = Share(*arguments.shard(num_shards, index))
        if share.count > 1:
            self._require_seed()
        return self._derive(OneShare((self._root,), share))

    def _require_seed(self) -> None:
        """Raises if the ranks, which are to share this stream, would each draw another order."""
        if any(source.data.is_unseeded() for source in sources_of(self._root)):
            raise ValueError(
                "the IterableDataset is shuffled or interleaved without a seed, so each rank has "
                "another order, and their shares would lose some rows and repeat others; give it "
                "the same seed= on every rank. If it has one, upgrade to NumPy 2, since NumPy 1 "
                "forgets the seed of a generator that is copied"
            )

    def map_batches(
        self, function: Function, *, batch_size: int = 1000, num_threads: int = 1
    ) -> Self:
        """Returns a stream of what `function` makes of the rows, as in `Dataset.map_batches`.

        It is called anew in each pass. A resumed pass is exact if it gives the same results again.
        """
        options = MapOptions.checked(function, batch_size, num_threads)
        return self._derive(Map((self._root,), options))

    def tokenize(
        self,
        tokenizer: Any,
        column: str = "text",
        *,
        num_threads: int | None = None,
        **options: Unpack[_text.TextKeywords],
    ) -> Self:
        """Returns a stream that is tokenized as by `Dataset.tokenize`, anew in each pass.

        Later changes to the tokenizer do not affect the stream.
        """
        task = _text.text_task(tokenizer, column, options)
        return self._derive(Tokenize.after(self._root, task, num_threads))

    def tokenize_chat(
        self,
        tokenizer: Any,
        column: str = "messages",
        *,
        num_threads: int | None = None,
        **options: Unpack[_text.ChatKeywords],
    ) -> Self:
        """Returns a stream that is tokenized as by `Dataset.tokenize_chat`, anew in each pass.

        Later changes to the tokenizer do not affect the stream.
        """
        task = _text.chat_task(tokenizer, column, options)
        return self._derive(Tokenize.after(self._root, task, num_threads))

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
        """Returns a stream of packs, with the options of `Dataset.pack`.

        Here "best_fit" does not see all documents at once, but enough for a few hundred packs.
        """
        options = PackOptions(length, strategy, overflow, separator, boundaries, drop_last, seed)
        return self._derive(Pack((self._root,), options))

    def _derive(self, root: Node, *others: "Stream") -> Self:
        """Returns a stream with the tree `root`, which reads this stream and `others`.

        The new stream follows `set_epoch` on any of them.
        """
        stream = copy.copy(self)
        stream._root, stream._tallies = root, {}
        parents = [self._epoch, *(other._epoch for other in others)]
        stream._epoch = SharedEpoch(max(parent.value for parent in parents), parents=parents)
        return stream

    @property
    def report(self) -> Any:
        """The `PackReport` or the `MixReport` of this stream's latest pass in this process."""
        report = self._root.report(self._tallies)
        if report is None:
            raise AttributeError("only a stream that pack() or mix() made has a report")
        return report

    def set_epoch(self, epoch: int) -> None:
        """Chooses the shuffled order of later passes, also in derived streams and workers."""
        self._epoch.set(arguments.integer("epoch", epoch))
        # accelerate calls this before each pass, whatever the `collate_fn` returns.
        if (dispatcher := guard_dispatcher()) is not None and dispatcher.state.num_processes > 1:
            packs = (node for node in self._root.walk() if isinstance(node, Pack))
            if any(pack.options.boundaries for pack in packs):
                raise cannot_dispatch("packed batches")

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        """Yields light rows. In a `DataLoader` worker, it yields only that worker's share."""
        worker = data_loader_worker()
        share = Share(worker.id, worker.num_workers) if worker else Share()
        self._require_split()
        with closing(self._windows(share)) as views:
            for view in views:
                yield from row_pool(view).handles(range(len(view)))

    def __getstate__(self) -> dict[str, Any]:
        if multiprocessing.context.get_spawning_popen() is not None:
            # The check is made here, because a spawned worker has no process group to ask.
            self._require_split()
        return super().__getstate__()

    def _require_split(self) -> None:
        """Raises if a `DataLoader` on one of several ranks reads a stream that nothing splits."""
        distributed = initialized_distributed()
        is_shared = distributed and distributed.get_world_size() > model_parallel_peers()
        if not is_shared or all(self._root.shares_made()):
            return
        if any(calls_from(*_DATA_LOADERS)) and not any(calls_from(ACCELERATE_LOADERS)):
            raise ValueError(
                "a DataLoader does not split a stream by rank, so each row would be seen once for "
                "each rank; use padwise.Loader, or give the DataLoader "
                "stream.shard(world_size, rank). stream.shard(1, 0) says that this rank is meant "
                "to read all of the stream"
            )

    def batches(self) -> Generator[pa.RecordBatch, None, None]:
        """Yields all the rows as Arrow batches.

        The types may widen on the way: those of a batch can hold every batch before it.
        """
        common = CommonSchema()
        with closing(self._windows(Share())) as views:
            for view in views:
                schema = common.add("later rows", view.schema)
                for batch in view.batches(CACHED_BATCH_BYTES):
                    yield conform(batch, schema)

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        format: Literal["arrow", "parquet", "megatron"] = "arrow",
        max_shard_size: int | str = "500MB",
        num_shards: int | None = None,
        overwrite: bool = False,
        progress: bool = True,
        resume: bool = False,
    ) -> None:
        """Writes the rows to the folder `path`, as `Dataset.save` does.

        With `num_shards`, the rows are written twice, because they must be counted first.
        """
        options = _save.SaveOptions(format, max_shard_size, num_shards, overwrite, progress, resume)
        _save.save(self._savable(), path, options)

    def _savable(self) -> _save.Savable:
        return savable(self._root, self._epoch.value, self._tallies)

    def _windows(self, share: Share) -> Generator[View, None, None]:
        with ThreadGroup() as threads:
            context = Context(threads, self._epoch.value, share, self._tallies)
            for window in self._root.windows(context, None):
                yield window.view


def _register_with_torch() -> None:
    """Makes `Stream` a virtual subclass of `IterableDataset`, if torch has been imported."""
    if base := getattr(sys.modules.get("torch.utils.data"), "IterableDataset", None):
        base.register(Stream)


_register_with_torch()

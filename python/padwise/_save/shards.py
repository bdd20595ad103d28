"""Writing record batches into shard files of a given size or number of rows."""

import bisect
import io
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from padwise._save.rows import Portion
from padwise._save.staging import sync
from padwise._schema.names import INPUT_IDS
from padwise._schema.notes import is_same_schema
from padwise._schema.types import combined, is_list

#: The size to aim for in each Arrow record batch and each Parquet row group.
_GROUP_BYTES = {"arrow": 4 * 2**20, "parquet": 16 * 2**20}
_SYNC_BYTES = 32 * 2**20
_END_MARK_BYTES = 8


@dataclass(frozen=True)
class Written:
    """A shard file that has been written and closed."""

    path: Path
    schema: pa.Schema
    rows: int
    #: The number of ids in the column `input_ids`.
    tokens: int
    checksum: str


class _HashingSink(io.RawIOBase):
    """Takes the checksum of the bytes on their way to a file, while they are in the CPU's cache."""

    def __init__(self, file: pa.NativeFile) -> None:
        self.digest = xxhash.xxh3_64()
        self._file = file

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.digest.update(data)
        return int(self._file.write(data))


class ShardWriter:
    """Writes one shard file. Small batches are joined, since every batch costs readers time.

    Three things run at once: the caller makes the next batch, one thread writes the previous batch,
    and another thread syncs earlier batches to the disk.
    """

    def __init__(self, path: Path, schema: pa.Schema, format: str) -> None:
        self.path = path
        self.schema = schema
        self.rows = self._tokens = 0
        #: An upper bound on the size that the file has so far, if its format is Arrow.
        self.bytes = schema.serialize().size + _END_MARK_BYTES
        self._group_bytes = _GROUP_BYTES[format]
        self._pending: list[pa.RecordBatch] = []
        self._pending_bytes = 0
        self._synced_bytes = 0
        self._open = ExitStack()
        self._sink = _HashingSink(self._open.enter_context(pa.OSFile(str(path), "wb")))
        sink = pa.PythonFile(self._sink, "w")
        self._writer: Any
        if format == "arrow":
            self._writer = pa.ipc.new_stream(sink, schema)
        else:
            self._writer = pq.ParquetWriter(sink, schema, write_page_checksum=True)
        self._open.callback(self._writer.close)
        self._threads = self._open.enter_context(ThreadPoolExecutor(2, "padwise-save"))
        self._writing: Future[None] = Future()
        self._writing.set_result(None)
        self._syncing = self._writing

    def write(self, batch: pa.RecordBatch) -> None:
        self._tokens += _tokens_in(batch)
        while batch.num_rows:
            head = batch.slice(0, max(1, rows_within(batch, 2 * self._group_bytes)))
            batch = batch.slice(head.num_rows)
            size = pa.ipc.get_record_batch_size(head)
            self.rows += head.num_rows
            self.bytes += size
            self._pending.append(head)
            self._pending_bytes += size
            if self._pending_bytes * 2 > self._group_bytes:
                self._flush()

    def finish(self) -> Written:
        self._flush()
        self._writing.result()
        self._syncing.result()
        self._open.close()
        return Written(
            self.path, self.schema, self.rows, self._tokens, self._sink.digest.hexdigest()
        )

    def abandon(self) -> None:
        """Removes the file after a failure, and ignores I/O errors such as a full disk."""
        with suppress(OSError, pa.ArrowException):
            self._open.close()
        # Otherwise a ParquetWriter would close itself when it is collected, and fail again.
        self._writer.is_open = False
        with suppress(OSError):
            self.path.unlink()

    def _flush(self) -> None:
        if self._pending:
            table = pa.Table.from_batches(combined(self._pending), self._pending[0].schema)
            self._writing.result()
            self._writing = self._threads.submit(self._writer.write_table, table)
        self._pending, self._pending_bytes = [], 0
        if self.bytes - self._synced_bytes > _SYNC_BYTES and self._syncing.done():
            # The system reports a failed write only once, so no sync's error may be dropped.
            self._syncing.result()
            self._synced_bytes = self.bytes
            self._syncing = self._threads.submit(sync, self.path)


def _tokens_in(batch: pa.RecordBatch) -> int:
    if INPUT_IDS not in batch.schema.names:
        return 0
    ids = batch[INPUT_IDS]
    while is_list(ids.type):
        ids = ids.flatten()
    return len(ids)


def rows_within(batch: pa.RecordBatch, room: int) -> int:
    """Returns how many of the batch's leading rows fit in `room` bytes, as Arrow."""
    if pa.ipc.get_record_batch_size(batch) <= room:
        return int(batch.num_rows)

    def size(rows: int) -> int:
        return int(pa.ipc.get_record_batch_size(batch.slice(0, rows)))

    return bisect.bisect_right(range(1, batch.num_rows), room, key=size)


def even_counts(rows: int, shards: int) -> list[int]:
    """Returns the row count of each shard. For 10 rows in 3 shards, that is `[4, 3, 3]`.

    No shard is empty, so there may be fewer shards than were asked for.
    """
    shards = min(shards, rows)
    return [rows // shards + (index < rows % shards) for index in range(shards)]


def write_shards(
    portions: Iterable[Portion],
    folder: Path,
    stem: str,
    format: str,
    limit: int | list[int],
    before: Sequence[Written] = (),
    convert: Callable[[pa.RecordBatch], pa.RecordBatch] = lambda batch: batch,
    record: Callable[[int, Written, Portion], None] | None = None,
) -> list[Written]:
    """Writes the rows to files named `{stem}-0`, `{stem}-1` and so on, and returns all of them.

    Args:
        limit: Either the most bytes in a shard, or the row count of each shard. A row that exceeds
            the byte limit gets a shard of its own. A change of schema starts a new shard.
        before: The shards that are there already.
        convert: Returns a batch as it is to be stored.
        record: Is given each finished shard's number, the shard, and its last row as it was read.
    """
    written = list(before)
    shard: ShardWriter | None = None

    def room(shard: ShardWriter, batch: pa.RecordBatch) -> int:
        if not is_same_schema(batch.schema, shard.schema):
            return 0
        if isinstance(limit, list):
            return limit[len(written)] - shard.rows
        return max(rows_within(batch, limit - shard.bytes), shard.rows == 0)

    def finish(full: ShardWriter, last: Portion) -> None:
        nonlocal shard
        finished, shard = full.finish(), None
        if record is not None:
            record(len(written), finished, last)
        written.append(finished)

    try:
        for portion in portions:
            batch = convert(portion.batch)
            while batch.num_rows:
                if shard is None:
                    shard = ShardWriter(folder / f"{stem}-{len(written)}", batch.schema, format)
                if rows := min(room(shard, batch), batch.num_rows):
                    shard.write(batch.slice(0, rows))
                    last = portion.without_first(rows - 1)
                    batch, portion = batch.slice(rows), portion.without_first(rows)
                if batch.num_rows:
                    finish(shard, last)
        if shard is not None:
            finish(shard, last)
    except BaseException:
        if shard is not None:
            shard.abandon()
        raise
    return written

"""The leaf of a stream's tree: it reads one share of some shards, and transforms the rows."""

import math
import statistics
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from padwise import _native
from padwise._data.fragment import Fragment
from padwise._data.map import transformed
from padwise._data.source_view import SourceView
from padwise._schema.unify import CommonSchema
from padwise._stream.files import ShardedFiles
from padwise._stream.node import Context, Node, Window, name_of
from padwise._stream.policy import Policy
from padwise._stream.reading import Chunk, Readable, read_chunks
from padwise._stream.shards import Request, Sharded, row_bytes
from padwise._stream.shares import deal
from padwise._stream.spread import Seat, among_readers, ending, spread, turned
from padwise._util import Integers
from padwise._util.pickling import Pickled
from padwise._util.threads import Prefetcher

READERS_FOR_SHUFFLING = 8
# The bytes that a chunk counts against the look-ahead on top of its rows, so that the number of
# empty chunks is bounded too.
_CHUNK_OVERHEAD = 2048
# Rows that stay in their team's chunk keep their numbers for error messages, but they also keep the
# other members' rows in memory.
_BYTES_LEFT_IN_PLACE = 32 << 20


@dataclass(frozen=True, eq=False)
class StreamSource(Node):
    _pickled = Pickled(
        "stream source", "data", "columns", "transform", "batch_size", "num_threads", "lookahead"
    )

    data: Sharded
    columns: Sequence[str] | None
    transform: Callable[[pa.RecordBatch], Any] | None
    batch_size: int
    num_threads: int
    lookahead: int

    def identity(self, policy: Policy) -> dict[str, Any]:
        return {
            "data": self.data.identity(policy),
            "columns": self.columns and list(self.columns),
            "transform": self.transform is not None,
            "stream_batch_size": self.batch_size,
            "stages": [],
        }

    def stamp(self) -> object:
        return [self.data.stamp(), name_of(self.transform)]

    def shares_made(self) -> list[int | None]:
        return [self.data.shares_made()]

    def windows(self, context: Context, cursor: Any) -> Iterator[Window]:
        rows = self.batch_size
        if shuffle := context.shuffle:
            # The chunks are small enough for each buffer to get rows from every reader.
            rows = min(rows, max(1, shuffle.buffer_size // READERS_FOR_SHUFFLING))
        readers, seat = self._share(context)
        if seat:
            rows = (rows - 1) * seat.member.count + 1
        # A user's code keeps the size of its batches, and a function is read by a single thread.
        is_bulk = self.transform is None and isinstance(self.data, ShardedFiles)
        bulk_threads = context.bulk_threads if is_bulk else 0
        chunks = read_chunks(context.threads, readers, rows, cursor, bulk_threads)
        made = Prefetcher[tuple[Fragment, Integers | None, Any, float]](
            context.threads,
            _own_rows(chunks, seat, context.epoch, cursor, self.transform is not None),
            lambda item: (self._transformed(item[0]), item[1], item[2], item[3]),
            limit=self.lookahead,
            weigh=lambda item: _CHUNK_OVERHEAD + sum(map(_bytes_of, item[0].batches)),
            threads=self.num_threads,
        )
        common = CommonSchema()
        for fragment, own, own_cursor, read in made:
            context.tallies[self] = read
            if fragment.rows:
                view = SourceView.of_fragment(fragment)
                # This raises an error if the files disagree on their columns.
                common.add(str(fragment.name), view.schema)
                yield Window(view if own is None else view.select(own), own_cursor)

    def _share(self, context: Context) -> tuple[Sequence[Sequence[Readable]], Seat | None]:
        """Returns what each reader of this share reads, and the share's seat if it is in a team."""
        readers, epoch, seed = 1, 0, None
        if shuffle := context.shuffle:
            readers, epoch = READERS_FOR_SHUFFLING, context.epoch
            seed = _native.mix([shuffle.seed, epoch])
        shares, policy = context.share.count, context.policy
        must_be_equal = shares > 1 and context.by_rows is not None
        by_rows = shares > 1 and bool(context.by_rows) and not context.by_tokens
        is_exact = by_rows and not (self.transform or context.changes_rows)
        shards = self.data.shards(Request(context.threads, shares, epoch, is_exact, policy))
        spreads = must_be_equal and policy.spreads_shares and not shards[0].is_counted
        if not (spreads and (layout := self.data.layout(context.threads, by_rows))):
            return deal(shards, context.share, readers, seed), None
        splits = [share for share in context.splits or [context.share] if share.count > 1]
        pieces, seat = spread(layout, splits, seed or 0)
        if seed is not None:
            pieces = [pieces[at] for at in _native.permutation(len(pieces), seed)]
        elif not (seat and context.splits):
            # The order of a team's pieces decides who gets which row, and a shard keeps its rows.
            pieces = turned(pieces, context.epoch)
        return among_readers(pieces, readers), seat

    def _transformed(self, chunk: Chunk) -> Fragment:
        """Returns the chunk's rows after the transform, named so that errors can point at them."""
        if self.transform is None:
            return Fragment([chunk.batch], chunk.name, chunk.first_row)
        batches = transformed(chunk.batch, self.transform, lambda: chunk.origin)
        if sum(map(len, batches)) == len(chunk.batch):
            return Fragment(batches, chunk.name, chunk.first_row)
        return Fragment(batches, f"what the transform made of {chunk.origin}")


def _own_rows(
    chunks: Generator[tuple[Chunk, Any, float], None, None],
    seat: Seat | None,
    epoch: int,
    cursor: Any,
    must_copy: bool,
) -> Generator[tuple[Chunk, Integers | None, Any, float], None, None]:
    """Adds to each chunk which of its rows are the seat's, or None if they all are.

    With `must_copy`, or once the team has read much, the chunk is a copy of just those rows.
    A seat's cursor also holds, under "dealt", what each member of the team had before the chunk.
    """
    dealt = np.zeros((2, seat.member.count if seat else 0), np.int64)
    if seat and cursor:
        dealt += cursor.get("dealt", 0)
    with closing(chunks):
        for chunk, start, read in chunks:
            if seat is None:
                yield chunk, None, start, read
                continue
            before = dealt.tolist()
            if len(own := seat.rows(row_bytes(chunk.batch), dealt)):
                # Small data is a single chunk, and its epochs must end at different rows too.
                own = np.roll(own, -math.ceil(ending(epoch) * len(own)))
                if must_copy or dealt[1].sum() > _BYTES_LEFT_IN_PLACE:
                    yield _copy_of(chunk, own), None, {**start, "dealt": before}, read
                else:
                    yield chunk, own, {**start, "dealt": before}, read


def _copy_of(chunk: Chunk, rows: Integers) -> Chunk:
    whole = SourceView.of_fragment(Fragment([chunk.batch], chunk.name, chunk.first_row))
    return replace(chunk, batch=whole.take(rows), name=f"this share of {chunk.origin}", first_row=0)


def sources_of(node: Node) -> list[StreamSource]:
    return [below for below in node.walk() if isinstance(below, StreamSource)]


def progress_of(node: Node, tallies: dict[Node, Any]) -> float:
    """Returns roughly what fraction of its share a pass has read, averaged over the sources."""
    return statistics.fmean(tallies.get(source, 0) for source in sources_of(node))


def _bytes_of(batch: pa.RecordBatch) -> int:
    try:
        return int(batch.nbytes)
    except pa.ArrowException:  # Older pyarrow cannot measure a slice of a view type.
        return int(batch.get_total_buffer_size())

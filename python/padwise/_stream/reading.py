"""Runs a share's readers on threads, and takes their rows in turn as one sequence of chunks."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from padwise._schema.types import combined
from padwise._stream.node import BULK_BYTES
from padwise._stream.shares import PartSlice
from padwise._util.threads import Prefetcher, ThreadGroup

# How many files a share's readers keep open between them, so that the wait for one file passes
# while another is read. Each reader has at least one.
_OPEN_FILES = 4
#: One thread reads for about this many that tokenize.
_THREADS_A_READER = 4
#: Where several parts are read at once, each is read this far ahead. Most parts fit in it.
_BYTES_AHEAD_IN_A_PART = 96 << 20


class Readable(Protocol):
    """What a reader takes from one shard."""

    def parts(self) -> Sequence[PartSlice]: ...


class ReaderCursor(NamedTuple):
    """How far a reader has come: whole shards, then parts of the next shard, then rows.

    `ReaderCursor(2, 1, 50)` follows 2 shards, 1 part of the third shard, and 50 rows of that
    shard's second part.
    """

    shard: int = 0
    part: int = 0
    row: int = 0

    def after(self, rows: int) -> "ReaderCursor":
        return self._replace(row=self.row + rows)


@dataclass(frozen=True, eq=False)
class Chunk:
    """A batch from one reader, with the origin of its rows and the cursor at which it starts."""

    batch: pa.RecordBatch
    name: str
    first_row: int
    start: ReaderCursor
    #: Roughly how far the chunk is into its reader's rows, from 0 to 1.
    progress: float

    @property
    def origin(self) -> str:
        return f"rows {self.first_row} to {self.first_row + len(self.batch) - 1} of {self.name}"

    def slice(self, offset: int, rows: int | None = None) -> "Chunk":
        batch, start = self.batch.slice(offset, rows), self.start.after(offset)
        return replace(self, batch=batch, first_row=self.first_row + offset, start=start)


def read_chunks(
    threads: ThreadGroup,
    readers: Sequence[Sequence[Readable]],
    rows: int,
    cursor: Any,
    bulk_threads: int = 0,
) -> Generator[tuple[Chunk, Any, float], None, None]:
    """Yields a chunk of up to `rows` rows from each reader in turn.

    With `bulk_threads`, as in `Context`, the chunks are large, and several parts are read at once.

    With each chunk come the cursor that resumes at that chunk, and roughly what fraction of the
    share has been read.

    A cursor holds under "turn" the number of the reader whose turn it is, and under "routes" each
    reader's `ReaderCursor` as a list, or None for a reader that has finished.
    """
    first = cursor["turn"] if cursor else 0
    cursors = list(cursor["routes"]) if cursor else [list(ReaderCursor()) for _ in readers]
    open_files = max(1, _OPEN_FILES // len(readers))
    parts_at_once = bulk_threads // _THREADS_A_READER

    def chunks_of(shards: Sequence[Readable], start: ReaderCursor) -> Iterator[Chunk]:
        if parts_at_once > 1:
            chunks = _read_parts_at_once(threads, shards, start, parts_at_once)
        else:
            chunks = _read_ahead(threads, shards, start, open_files)
        return _joined(chunks) if bulk_threads else _cut(chunks, rows)

    turns = deque(
        (at, chunks_of(readers[at], ReaderCursor(*cursors[at])))
        for at in [*range(first, len(readers)), *range(first)]
        if cursors[at] is not None
    )
    progress = [float(reader_cursor is None) for reader_cursor in cursors]
    while turns:
        at, reader = turns.popleft()
        chunk = next(reader, None)
        if chunk is None:
            cursors[at], progress[at] = None, 1.0
            continue
        cursors[at], progress[at] = list(chunk.start), chunk.progress
        yield chunk, {"turn": at, "routes": list(cursors)}, sum(progress) / len(progress)
        cursors[at] = list(chunk.start.after(len(chunk.batch)))
        turns.append((at, reader))


def _read_ahead(
    threads: ThreadGroup, shards: Sequence[Readable], start: ReaderCursor, open_files: int
) -> Iterator[Chunk]:
    """Returns the chunks of one reader from `start` on, which threads read ahead.

    Reading begins at once, so that all the readers wait for their first files together.

    The threads take the shards in turn. Each thread lasts for all of its shards, because an
    allocator is slow to reuse the memory of threads that have ended.
    """

    def read_each(numbers: range) -> Generator[Chunk | None, None, None]:
        """Yields the chunks of the shards with these numbers, and None after each shard."""
        for at in numbers:
            for part in _parts(shards, at, start):
                yield from _read_part(threads, *part)
            yield None

    def weigh(chunk: Chunk | None) -> int:
        """Lets one chunk fill the look-ahead, while a shard's end leaves room for a chunk."""
        return 1 if chunk is None else 2

    left = range(start.shard, len(shards))
    queues = [
        iter(Prefetcher(threads, read_each(left[turn::open_files]), limit=2, weigh=weigh))
        for turn in range(min(open_files, len(left)))
    ]
    in_turn = islice(cycle(queues), len(left))
    return (chunk for queue in in_turn for chunk in iter(queue.__next__, None))


def _read_parts_at_once(
    threads: ThreadGroup, shards: Sequence[Readable], start: ReaderCursor, count: int
) -> Iterator[Chunk]:
    """Yields the chunks of one reader from `start` on, while threads read `count` parts ahead."""
    parts = (part for at in range(start.shard, len(shards)) for part in _parts(shards, at, start))
    begun = (
        Prefetcher[Chunk](
            threads,
            _read_part(threads, *part),
            limit=_BYTES_AHEAD_IN_A_PART,
            weigh=lambda chunk: 1 + chunk.batch.get_total_buffer_size(),
        )
        for part in parts
    )
    # Listing a shard's parts may fail, and that error must follow the rows before it.
    for chunks in Prefetcher[Prefetcher[Chunk]](threads, begun, limit=count - 1):
        yield from chunks


def _parts(
    shards: Sequence[Readable], at: int, start: ReaderCursor
) -> Iterator[tuple[PartSlice, ReaderCursor]]:
    """Yields the parts of shard `at` from `start` on, each with the first row to read of it."""
    first = start if at == start.shard else ReaderCursor(at)
    for number, part in islice(enumerate(shards[at].parts()), first.part, None):
        yield part, first if number == first.part else ReaderCursor(at, number)


def _read_part(
    threads: ThreadGroup, part: PartSlice, start: ReaderCursor
) -> Generator[Chunk, None, None]:
    at = start._replace(row=0)
    for first_row, batch in part.read():
        threads.check()
        if start.row < at.row + len(batch):
            chunk = Chunk(batch, part.part.name, first_row, at, part.progress(at.row))
            yield chunk.slice(max(0, start.row - at.row))
        at = at.after(len(batch))


def _joined(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Joins neighbouring chunks that have one part and one schema, up to `BULK_BYTES`."""
    held: list[Chunk] = []
    size = 0

    def is_like_the_held(chunk: Chunk) -> bool:
        schema, first = chunk.batch.schema, held[0]
        is_same_part = chunk.start._replace(row=0) == first.start._replace(row=0)
        return is_same_part and schema.equals(first.batch.schema, check_metadata=True)

    def joined() -> list[Chunk]:
        batches = combined([chunk.batch for chunk in held]) if len(held) > 1 else []
        return [replace(held[0], batch=batches[0])] if len(batches) == 1 else held

    for chunk in chunks:
        size += (own := chunk.batch.get_total_buffer_size())
        if held and (size > BULK_BYTES or not is_like_the_held(chunk)):
            yield from joined()
            held, size = [], own
        held.append(chunk)
    yield from joined()


def _cut(chunks: Iterator[Chunk], rows: int) -> Iterator[Chunk]:
    for chunk in chunks:
        for offset in range(0, len(chunk.batch), rows):
            yield chunk.slice(offset, rows)

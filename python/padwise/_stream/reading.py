"""Runs a share's readers on threads, and takes their rows in turn as one sequence of chunks."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any, NamedTuple

import pyarrow as pa

from padwise._stream.shares import ShardSlice
from padwise._util.threads import Prefetcher, ThreadGroup

# Files open at once for a single reader, so that the wait for one passes while another is read.
_OPEN_FILES = 4


class ReaderPlace(NamedTuple):
    """What a reader has behind it: whole shards, then parts of the next, then rows."""

    shard: int = 0
    part: int = 0
    row: int = 0

    def after(self, rows: int) -> "ReaderPlace":
        return self._replace(row=self.row + rows)


@dataclass(frozen=True, eq=False)
class Chunk:
    batch: pa.RecordBatch
    name: str
    first_row: int
    start: ReaderPlace
    #: About how far into its reader's rows it is, from 0 to 1.
    progress: float

    def slice(self, offset: int, rows: int | None = None) -> "Chunk":
        batch, start = self.batch.slice(offset, rows), self.start.after(offset)
        return replace(self, batch=batch, first_row=self.first_row + offset, start=start)


def read_chunks(
    threads: ThreadGroup, readers: Sequence[Sequence[ShardSlice]], rows: int, place: Any
) -> Generator[tuple[Chunk, Any, float], None, None]:
    """Up to `rows` rows from each reader in turn, with the place that starts at that chunk, and
    about how much of the share is read.

    A place holds whose turn it is, and under "routes" where each reader is. None is at its end.
    """
    first = place["turn"] if place else 0
    places = list(place["routes"]) if place else [list(ReaderPlace()) for _ in readers]
    open_files = max(1, _OPEN_FILES // len(readers))
    turns = deque(
        (at, _cut(_read_ahead(threads, readers[at], ReaderPlace(*places[at]), open_files), rows))
        for at in [*range(first, len(readers)), *range(first)]
        if places[at] is not None
    )
    progress = [float(each is None) for each in places]
    while turns:
        at, reader = turns.popleft()
        chunk = next(reader, None)
        if chunk is None:
            places[at], progress[at] = None, 1.0
            continue
        places[at], progress[at] = list(chunk.start), chunk.progress
        yield chunk, {"turn": at, "routes": list(places)}, sum(progress) / len(progress)
        places[at] = list(chunk.start.after(len(chunk.batch)))
        turns.append((at, reader))


def _read_ahead(
    threads: ThreadGroup, shards: Sequence[ShardSlice], start: ReaderPlace, open_files: int
) -> Iterator[Chunk]:
    """Begins to read at once, so that the readers wait for their first files together.

    The threads take the shards in turn. They last for all of them, because an allocator is slow to
    reuse the memory of threads that have ended.
    """

    def read_each(numbers: range) -> Generator[Chunk | None, None, None]:
        """None follows the chunks of each shard."""
        for at in numbers:
            yield from _read(threads, shards[at], start if at == start.shard else ReaderPlace(at))
            yield None

    def weigh(chunk: Chunk | None) -> int:
        """One chunk may wait, but the end of a shard does not hold up the next."""
        return 1 if chunk is None else 2

    left = range(start.shard, len(shards))
    queues = [
        iter(Prefetcher(threads, read_each(left[turn::open_files]), limit=2, weigh=weigh))
        for turn in range(min(open_files, len(left)))
    ]
    in_turn = islice(cycle(queues), len(left))
    return (chunk for queue in in_turn for chunk in iter(queue.__next__, None))


def _read(threads: ThreadGroup, shard: ShardSlice, start: ReaderPlace) -> Iterator[Chunk]:
    skip = start.row
    for number, part in islice(enumerate(shard.parts()), start.part, None):
        at = ReaderPlace(start.shard, number)
        for first_row, batch in part.read():
            threads.check()
            if skip < at.row + len(batch):
                chunk = Chunk(batch, part.part.name, first_row, at, part.progress(at.row))
                yield chunk.slice(max(0, skip - at.row))
            at = at.after(len(batch))
        skip = 0


def _cut(chunks: Iterator[Chunk], rows: int) -> Iterator[Chunk]:
    for chunk in chunks:
        for offset in range(0, len(chunk.batch), rows):
            yield chunk.slice(offset, rows)

"""Reads a reader's routes on threads, and deals their rows out as one sequence of chunks."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import pyarrow as pa

from padwise._stream._shares import Visit
from padwise._threads import Ahead, Crew

# Files open at once on a single route, so that the wait for one passes while another is read.
_OPEN_FILES = 4

# A place on a route: the visit, the portion within it, and the rows taken from that.
Place = list[int]


@dataclass(frozen=True, eq=False)
class Chunk:
    batch: pa.RecordBatch
    name: str
    first_row: int
    mark: Any
    """Given to `chunks`, it makes this the first chunk."""


def chunks(
    crew: Crew, routes: Sequence[Sequence[Visit]], rows: int, mark: Any
) -> Generator[Chunk, None, None]:
    """Up to `rows` rows from each route in turn."""
    turn = mark["turn"] if mark else 0
    places: list[Place | None] = list(mark["routes"]) if mark else [[0, 0, 0] for _ in routes]
    threads = max(1, _OPEN_FILES // len(routes))
    turns = deque(
        (at, _slices(_follow(crew, routes[at], place, threads), rows))
        for at in [*range(turn, len(routes)), *range(turn)]
        if (place := places[at]) is not None
    )
    while turns:
        at, route = turns.popleft()
        chunk = next(route, None)
        if chunk is None:
            places[at] = None
            continue
        visit, portion, taken = places[at] = chunk.mark
        yield Chunk(chunk.batch, chunk.name, chunk.first_row, {"turn": at, "routes": list(places)})
        places[at] = [visit, portion, taken + len(chunk.batch)]
        turns.append((at, route))


def _follow(crew: Crew, route: Sequence[Visit], place: Place, threads: int) -> Iterator[Chunk]:
    """Begins to read at once, so that the routes wait for their first files together.

    The threads take the visits in turn. They last for the whole route, because an allocator is
    slow to reuse the memory of threads that have ended.
    """
    visits = range(place[0], len(route))
    readers = [
        iter(
            Ahead[Chunk | None](
                crew,
                _read_each(crew, route, visits[turn::threads], place),
                # One chunk may wait, but the end of a visit does not hold up the next.
                limit=2,
                weigh=lambda chunk: 1 if chunk is None else 2,
            )
        )
        for turn in range(min(threads, len(visits)))
    ]
    return (
        chunk
        for reader in islice(cycle(readers), len(visits))
        for chunk in iter(reader.__next__, None)
    )


def _read_each(
    crew: Crew, route: Sequence[Visit], visits: range, place: Place
) -> Generator[Chunk | None, None, None]:
    """None follows the chunks of each visit."""
    for at in visits:
        yield from _read(crew, route[at], max(place, [at, 0, 0]))
        yield None


def _read(crew: Crew, visit: Visit, place: Place) -> Iterator[Chunk]:
    at, first_portion, skip = place
    for index, portion in islice(enumerate(visit.portions()), first_portion, None):
        taken = 0
        for first_row, batch in portion.read():
            crew.check()
            start = max(0, skip - taken)
            if start < len(batch):
                mark = [at, index, taken + start]
                yield Chunk(batch.slice(start), portion.part.name, first_row + start, mark)
            taken += len(batch)
        skip = 0


def _slices(chunks: Iterator[Chunk], rows: int) -> Iterator[Chunk]:
    for chunk in chunks:
        visit, portion, taken = chunk.mark
        for start in range(0, len(chunk.batch), rows):
            mark = [visit, portion, taken + start]
            yield Chunk(chunk.batch.slice(start, rows), chunk.name, chunk.first_row + start, mark)

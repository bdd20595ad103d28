"""Reads a reader's routes on threads, and deals their rows out as one sequence of chunks."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa

from padwise._stream._shares import Visit
from padwise._threads import Ahead, Crew

# Files open at once on a single route, so that the wait for one passes while another is read.
_OPEN_FILES = 4

# A place on a route: the visit, the portion within it, and the rows taken from that.
Place = list[int]


@dataclass(frozen=True)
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
    open_files = max(2, _OPEN_FILES // len(routes))
    turns = deque(
        (at, _slices(_follow(crew, routes[at], place, open_files), rows))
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


def _follow(crew: Crew, route: Sequence[Visit], place: Place, open_files: int) -> Iterator[Chunk]:
    """Begins to read at once, so that the routes wait for their first files together."""
    readers = (
        Ahead[Chunk](crew, _read(crew, route[at], max(place, [at, 0, 0])), limit=1)
        for at in range(place[0], len(route))
    )
    reading = deque(islice(readers, open_files))

    def in_order() -> Iterator[Chunk]:
        while reading:
            yield from reading.popleft()
            reading.extend(islice(readers, 1))

    return in_order()


def _read(crew: Crew, visit: Visit, place: Place) -> Generator[Chunk, None, None]:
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

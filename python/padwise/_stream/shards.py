"""One interface to all that a stream can read: shards of known size that can list their parts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from padwise import _files
from padwise._data.source_view import SourceView
from padwise._stream.policy import Policy
from padwise._util import Integers
from padwise._util.pickling import Picklable
from padwise._util.threads import ThreadGroup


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
    #: For a file that can be cut anywhere, this returns the rows that start in a range of bytes.
    cut: Callable[[range], ShardPart] | None = None

    @classmethod
    def of(cls, size: int, part: ShardPart) -> "Shard":
        return cls(size, lambda: [part])


class Layout(NamedTuple):
    """A source as shards that are as fine as it is worth making them."""

    shards: Sequence[Shard]
    #: How much of the shards it takes for chance to even out their rows, in their unit.
    least: int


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


def row_bytes(batch: pa.RecordBatch) -> Integers:
    return SourceView.of_batches([batch]).row_bytes()

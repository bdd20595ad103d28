"""The units in which a stream's input is read and shared out."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa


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

"""Shuffling a stream, one buffer at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from padwise import _native
from padwise._stream._shares import Share
from padwise._stream._windows import Cursor, Opener, Window


@dataclass(frozen=True)
class Shuffle:
    """Each buffer is emptied before the next is filled. One that swapped rows in and out would
    hold rows of any age, and could not be made again without reading from the start."""

    seed: int
    buffer_size: int

    def windows(self, upstream: Opener, epoch: int, share: Share, mark: Any) -> Iterator[Window]:
        mark = mark or {"from": None, "window": 0}
        cursor, number = Cursor(upstream, mark["from"]), mark["window"]
        while not cursor.at_end:
            data = cursor.peek(self.buffer_size)
            seed = _native.mix([self.seed, epoch, share.index, number])
            yield Window(data.shuffle(seed), {"from": cursor.position, "window": number})
            cursor.advance(len(data))
            number += 1

    def identity(self) -> str:
        return f"shuffle({self.seed}, {self.buffer_size})"

"""Shuffling a stream, one buffer at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from padwise import _native
from padwise._stream._node import Context, Cursor, ShuffleOptions, Stage, Window


@dataclass(frozen=True, eq=False)
class Shuffle(Stage):
    """Each buffer is emptied before the next is filled. One that swapped rows in and out would
    hold rows of any age, and could not be made again without reading from the start."""

    options: ShuffleOptions

    def describe(self) -> str:
        return f"shuffle({self.options.seed}, {self.options.buffer_size})"

    def windows(self, context: Context, place: Any) -> Iterator[Window]:
        place = place or {"from": None, "window": 0}
        cursor = Cursor(self.inputs[0], replace(context, shuffle=self.options), place["from"])
        number = place["window"]
        while not cursor.at_end:
            view = cursor.peek(self.options.buffer_size)
            seed = _native.mix([self.options.seed, context.epoch, context.share.index, number])
            yield Window(view.shuffled(seed), {"from": cursor.place, "window": number})
            cursor.advance(len(view))
            number += 1

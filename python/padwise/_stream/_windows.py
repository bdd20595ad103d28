"""How stages pass rows on, and why a stream can resume from a few numbers.

A stage yields windows, each a small `Dataset`, and makes each from one run of consecutive rows of
the stage before. It never keeps rows in any other way. So all that is needed to make a window
again, and all that follow it, is its mark: the position of that run, and a counter or two.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any, Protocol

from padwise._dataset import Dataset
from padwise._stream._shares import Share

# The size of the record batches that rows are copied out in.
BATCH_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Window:
    data: Dataset
    """Never empty."""
    mark: Any
    """Plain data."""


# Yields windows from the one with the given mark on, or from the first for None.
Opener = Callable[[Any], Iterator[Window]]


class Stage(Protocol):
    def windows(
        self, upstream: Opener, epoch: int, share: Share, mark: Any
    ) -> Iterator[Window]: ...

    def identity(self) -> str: ...


class Cursor:
    """A position in a sequence of windows, from which a stage can look ahead."""

    def __init__(self, upstream: Opener, position: Any) -> None:
        mark, offset = position or (None, 0)
        self._windows = upstream(mark)
        self._held: deque[Window] = deque()
        self._offset = offset  # the rows of the first window held that are behind the cursor
        if position and not (self._hold_next() and self._is_at(mark)):
            raise ValueError("cannot resume: the stream no longer gives the rows that it did")

    def _is_at(self, mark: Any) -> bool:
        return bool(self._held[0].mark == mark and self._offset < len(self._held[0].data))

    def _hold_next(self) -> bool:
        window = next(self._windows, None)
        if window is not None:
            self._held.append(window)
        return window is not None

    @property
    def at_end(self) -> bool:
        return not (self._held or self._hold_next())

    @property
    def position(self) -> list[Any]:
        """Plain data for `Cursor`. There is none at the end."""
        return [self._held[0].mark, self._offset]

    def ahead(self) -> Iterator[Dataset]:
        """The rows from here on, a window at a time, reading no more than is asked for."""
        for index in count():
            if index == len(self._held) and not self._hold_next():
                return
            data = self._held[index].data
            yield (
                data.select(range(self._offset, len(data))) if self._offset and not index else data
            )

    def peek(self, rows: int, *, whole_windows: bool = False) -> Dataset:
        """The next `rows` rows, or as many as there are."""
        parts = []
        for data in self.ahead():
            parts.append(data if whole_windows or len(data) <= rows else data.select(range(rows)))
            rows -= len(data)
            if rows <= 0:
                break
        return parts[0] if len(parts) == 1 else Dataset(parts)

    def advance(self, rows: int) -> None:
        self._offset += rows
        while self._held and self._offset >= len(self._held[0].data):
            self._offset -= len(self._held.popleft().data)

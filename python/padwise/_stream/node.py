"""The nodes of a stream, how they pass rows on, and why a stream resumes from a few numbers.

A node yields windows, each a small view. A stage makes each window from consecutive rows of its
inputs, and never keeps rows in any other way. So all that is needed to make a window again, and all
that follow it, is its place: where those rows began, and a counter or two.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from padwise._data.join import joined
from padwise._data.view import View
from padwise._stream.policy import CURRENT, Policy
from padwise._util.pickling import Picklable, Pickled
from padwise._util.threads import ThreadGroup

#: A window can be a large shuffle buffer, of which a stage wants only the start.
_ROWS_AHEAD_AT_ONCE = 16_384


@dataclass(frozen=True)
class Window:
    view: View
    """Never empty."""
    place: Any
    """Plain data."""


@dataclass(frozen=True)
class Share(Picklable):
    """That of rank or worker `index`, of `count`."""

    _pickled = Pickled("share", "index", "count")

    index: int = 0
    count: int = 1


@dataclass(frozen=True)
class ShuffleOptions(Picklable):
    _pickled = Pickled("shuffle options", "seed", "buffer_size", "max_bytes")

    seed: int
    buffer_size: int
    max_bytes: int | None = None


@dataclass(frozen=True)
class Context:
    """What the nodes of one pass have in common."""

    threads: ThreadGroup
    epoch: int
    share: Share
    tallies: dict["Node", Any]
    """Where a node leaves its counts. Streams share nodes, so a node keeps nothing itself."""
    policy: Policy = CURRENT
    by_rows: bool = False
    """Whether the shares should hold equally many rows, and not bytes."""
    by_tokens: bool = False
    """Whether a stage above the node goes by its tokens, so that the number of rows says little."""
    shuffle: ShuffleOptions | None = None
    """That of the nearest shuffle above the node. A source reads in random order for it."""


@dataclass(frozen=True, eq=False)
class Node(Picklable, ABC):
    _pickled = Pickled("node", "inputs")

    inputs: tuple["Node", ...]

    @abstractmethod
    def windows(self, context: Context, place: Any) -> Iterator[Window]:
        """From the window at `place` on, or from the first for None."""

    @abstractmethod
    def identity(self, policy: Policy) -> dict[str, Any]:
        """What must be the same for a place to mean the same. Loader states store it."""

    def report(self, tallies: dict["Node", Any]) -> Any:
        """Returns the report of the topmost node that packs or mixes, or None without one."""
        return self.inputs[0].report(tallies) if self.inputs else None

    def shares_made(self) -> list[int | None]:
        """Returns, for each source, into how many shares it was split, or None if it was not."""
        return [count for node in self.inputs for count in node.shares_made()]

    def walk(self) -> Iterator["Node"]:
        """This node, then all below it."""
        yield self
        for node in self.inputs:
            yield from node.walk()

    def branches(self) -> Iterator[tuple["Node", ...]]:
        """For each source, the nodes from this one down to it."""
        below = [branch for node in self.inputs for branch in node.branches()]
        return ((self, *branch) for branch in below or [()])


class Stage(Node):
    """A node with one input."""

    @abstractmethod
    def describe(self, policy: Policy) -> str:
        """The stage and its options, as loader states spell them."""

    def identity(self, policy: Policy) -> dict[str, Any]:
        below = self.inputs[0].identity(policy)
        return {**below, "stages": [*below["stages"], self.describe(policy)]}


class Cursor:
    """Goes through the rows of a node, and can look ahead."""

    def __init__(self, node: Node, context: Context, place: Any) -> None:
        window_place, offset = place or (None, 0)
        self._windows = node.windows(context, window_place)
        self._held: deque[Window] = deque()
        self._offset = offset  # the rows of the first window held that are behind the cursor
        if place and not (self._hold_next() and self._is_in(window_place)):
            raise ValueError("cannot resume: the stream no longer gives the rows that it did")

    def _is_in(self, place: Any) -> bool:
        return bool(self._held[0].place == place and self._offset < len(self._held[0].view))

    def _hold_next(self) -> bool:
        window = next(self._windows, None)
        if window is not None:
            self._held.append(window)
        return window is not None

    @property
    def at_end(self) -> bool:
        return not (self._held or self._hold_next())

    @property
    def place(self) -> list[Any]:
        """Plain data for a new `Cursor` to start from. There is none at the end."""
        return [self._held[0].place, self._offset]

    def _spans(self) -> Iterator[tuple[View, range]]:
        """The rows from here on, a window at a time, reading no more than is asked for."""
        for index in count():
            if index == len(self._held) and not self._hold_next():
                return
            view = self._held[index].view
            yield view, range(0 if index else self._offset, len(view))

    def ahead(self) -> Iterator[View]:
        """The same rows, in views of bounded size, which end alike wherever the cursor is."""
        for view, span in self._spans():
            for start in range(-(span.start % _ROWS_AHEAD_AT_ONCE), len(span), _ROWS_AHEAD_AT_ONCE):
                yield _part(view, span[max(start, 0) : start + _ROWS_AHEAD_AT_ONCE])

    def hold(self, rows: int) -> int:
        """Reads whole windows until `rows` rows are ahead, and returns how many are then."""
        held = 0
        for _, span in self._spans():
            if (held := held + len(span)) >= rows:
                break
        return held

    def peek(self, rows: int) -> View:
        """The next `rows` rows, or as many as there are."""
        views = []
        for view, span in self._spans():
            views.append(_part(view, span[:rows]))
            if (rows := rows - len(span)) <= 0:
                break
        return views[0] if len(views) == 1 else joined(views)

    def advance(self, rows: int) -> None:
        self._offset += rows
        while self._held and self._offset >= len(self._held[0].view):
            self._offset -= len(self._held.popleft().view)


def _part(view: View, span: range) -> View:
    return view if len(span) == len(view) else view.select(span)

"""The nodes of a stream, how they pass rows on, and why a stream resumes from a few numbers.

A node yields windows, each of which is a small view. A stage makes each window from consecutive
rows of its inputs, and never keeps rows in any other way. So a window, and all that follow it, can
be made again from the window's cursor alone. The cursor is plain data that says where those input
rows began, with a counter or two.
"""

import functools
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

#: The size of the windows and pieces of a save in bulk. Each hand-over between threads holds the
#: GIL for a while, so larger ones scale to more cores.
BULK_BYTES = 4 << 20
#: The most rows in one view from `RowQueue.ahead`. A window can be a large shuffle buffer, of which
#: a stage wants only the start.
_ROWS_AHEAD_AT_ONCE = 16_384


class CannotResume(ValueError):
    """A cursor points at no row, so the source or a function of the user's has changed."""


@dataclass(frozen=True)
class Window:
    """The rows that a node passes on at one time."""

    #: The rows. There is always at least one.
    view: View
    #: Plain data from which `Node.windows` can start again at this window.
    cursor: Any


@dataclass(frozen=True)
class Share(Picklable):
    """The part of the data that belongs to rank or worker number `index`, out of `count`."""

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
    #: The counts that each node records during the pass. Streams share nodes, so a node keeps no
    #: counts itself.
    tallies: dict["Node", Any]
    policy: Policy = CURRENT
    #: Whether the shares should be equal in rows rather than in bytes. It is None if they need not
    #: be equal, as for workers alone, of which none waits for another.
    by_rows: bool | None = None
    #: Whether a stage above the node packs or mixes by tokens, in which case equal numbers of rows
    #: would not make the shares equal.
    by_tokens: bool = False
    #: Whether a stage above the node may add or drop rows, and more of them in some places.
    changes_rows: bool = False
    #: The options of the nearest shuffle above the node. If there is one, a source reads its shards
    #: and parts in random order.
    shuffle: ShuffleOptions | None = None
    #: If `Stream.shard` made `share`, the shares of shares that it consists of, the widest first.
    splits: tuple[Share, ...] = ()
    #: Whether the pass is that of a `save`. No loader state then holds its cursors.
    is_saving: bool = False
    #: In a save whose rows do not depend on where windows end, the number of threads that it has
    #: work for. Its nodes then make large windows, and several at once. It is 0 in any other pass.
    bulk_threads: int = 0


@dataclass(frozen=True, eq=False)
class Node(Picklable, ABC):
    """A source or a stage in a stream's tree. It is immutable, so that streams can share it."""

    _pickled = Pickled("node", "inputs")

    inputs: tuple["Node", ...]

    @abstractmethod
    def windows(self, context: Context, cursor: Any) -> Iterator[Window]:
        """Yields the windows from the one at `cursor` on, or all of them if `cursor` is None."""

    @abstractmethod
    def identity(self, policy: Policy) -> dict[str, Any]:
        """Returns what must stay the same for a cursor to point at the same rows.

        Loader states store the result.
        """

    def stamp(self) -> object:
        """Returns plain data for what else this node's rows depend on, beside its `identity`.

        A save resumes only if that is the same. It may tell where the data is stored.
        """
        return None

    def report(self, tallies: dict["Node", Any]) -> Any:
        """Returns the report of the topmost node that packs or mixes, or None without one."""
        return self.inputs[0].report(tallies) if self.inputs else None

    def shares_made(self) -> list[int | None]:
        """Returns, for each source, into how many shares it was split, or None if it was not."""
        return [count for node in self.inputs for count in node.shares_made()]

    def most_shares_made(self) -> int:
        """Returns the most shares into which any source was split, or 1 if none was."""
        return max(count or 1 for count in self.shares_made())

    def walk(self) -> Iterator["Node"]:
        """Yields this node, and then all the nodes below it."""
        yield self
        for node in self.inputs:
            yield from node.walk()

    def branches(self) -> Iterator[tuple["Node", ...]]:
        """Yields, for each source, the path of nodes from this one down to that source."""
        below = [branch for node in self.inputs for branch in node.branches()]
        return ((self, *branch) for branch in below or [()])


class Stage(Node):
    """A node with one input."""

    @abstractmethod
    def describe(self, policy: Policy) -> str:
        """Returns the stage's name and options, in the form that loader states store."""

    def identity(self, policy: Policy) -> dict[str, Any]:
        below = self.inputs[0].identity(policy)
        return {**below, "stages": [*below["stages"], self.describe(policy)]}


class RowQueue:
    """The rows of a node as a queue, which reads more windows when it is asked to look ahead.

    Only `advance` removes rows. The queue starts at `cursor`, which is the `cursor` of an earlier
    queue, or None for the node's first row.
    """

    def __init__(self, node: Node, context: Context, cursor: Any) -> None:
        window_cursor, offset = cursor or (None, 0)
        self._windows = node.windows(context, window_cursor)
        self._held: deque[Window] = deque()
        #: How many rows of the first window in `_held` have been consumed.
        self._offset = offset
        if cursor and not (self._hold_next() and self._is_in(window_cursor)):
            raise CannotResume("cannot resume: the stream no longer gives the rows that it did")

    def _is_in(self, cursor: Any) -> bool:
        """Returns whether the first window has this cursor, and has a row at the offset."""
        return bool(self._held[0].cursor == cursor and self._offset < len(self._held[0].view))

    def _hold_next(self) -> bool:
        """Reads one more window into the queue, and returns whether there was one."""
        window = next(self._windows, None)
        if window is not None:
            self._held.append(window)
        return window is not None

    @property
    def at_end(self) -> bool:
        return not (self._held or self._hold_next())

    @property
    def cursor(self) -> list[Any]:
        """Plain data from which a new `RowQueue` can start at this queue's next row.

        It can be read only once `at_end` has been found false.
        """
        return [self._held[0].cursor, self._offset]

    def _spans(self) -> Iterator[tuple[View, range]]:
        """Yields each window's view and its unconsumed positions, reading only on demand."""
        for index in count():
            if index == len(self._held) and not self._hold_next():
                return
            view = self._held[index].view
            yield view, range(0 if index else self._offset, len(view))

    def ahead(self) -> Iterator[View]:
        """Yields the coming rows in views of bounded size, without consuming them.

        The views end at fixed positions of each window, wherever the queue starts. With a bound of
        10 rows and 3 rows consumed, they would hold the rows 3 to 9, 10 to 19, and so on.
        """
        for view, span in self._spans():
            for start in range(-(span.start % _ROWS_AHEAD_AT_ONCE), len(span), _ROWS_AHEAD_AT_ONCE):
                yield _part(view, span[max(start, 0) : start + _ROWS_AHEAD_AT_ONCE])

    def hold(self, rows: int) -> int:
        """Reads whole windows until the queue has `rows` rows, and returns the number counted.

        The result is less than `rows` only if the node has no more rows.
        """
        held = 0
        for _, span in self._spans():
            if (held := held + len(span)) >= rows:
                break
        return held

    def peek(self, rows: int) -> View:
        """Returns the next `rows` rows, or as many as there are, without consuming them."""
        views = []
        for view, span in self._spans():
            views.append(_part(view, span[:rows]))
            if (rows := rows - len(span)) <= 0:
                break
        return views[0] if len(views) == 1 else joined(views)

    def advance(self, rows: int) -> None:
        """Consumes the next `rows` rows, which the queue must have read already."""
        self._offset += rows
        while self._held and self._offset >= len(self._held[0].view):
            self._offset -= len(self._held.popleft().view)


def _part(view: View, span: range) -> View:
    return view if len(span) == len(view) else view.select(span)


def name_of(function: object) -> str:
    """Returns the name by which a `stamp` knows a function of the user's."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__qualname__", type(function).__qualname__)

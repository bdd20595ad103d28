"""The batches that one rank is to build in one pass, over a Dataset or over a Stream."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from padwise import _native
from padwise._collate._recipe import Cost
from padwise._data._checksums import checksum, view_checksum
from padwise._data._view import View
from padwise._loader import _dealing
from padwise._loader._batching import Batches, Batching, Epochs
from padwise._loader._checkpoints import Pass
from padwise._stream._node import Context, Cursor, Node
from padwise._stream._shares import Share
from padwise._util import Integers
from padwise._util._cached import cached_property
from padwise._util._threads import ThreadGroup

# Over a stream, lengths are grouped among the rows that would fill this many batches ungrouped.
_BATCHES_GROUPED = 128


class Job(NamedTuple):
    view: View
    positions: Integers
    key: int
    """Differs between the batches of a rank's epoch, and stays the same after a resume."""
    place: dict[str, Any]
    """Where to go on from once this batch is handed out."""


# Going on to the next group of jobs may wait for data; going on within one never does.
JobGroups = Iterator[Iterator[Job]]


class DatasetSchedule:
    def __init__(self, view: View, batching: Batching, cost: Cost, even: bool) -> None:
        self._view, self._batching, self._cost, self._even = view, batching, cost, even
        self._epochs = Epochs(batching, cost)
        if batching.max_tokens is not None:
            self._epochs.batches(0)  # a row over the budget should not wait for the first pass

    def identity(self, share: Share) -> dict[str, Any]:
        return self._identity

    @cached_property
    def _identity(self) -> dict[str, Any]:
        widths, multiple, joined = self._cost
        cost = [checksum(widths), multiple, joined] if self._batching.needs_lengths else None
        return {"data": view_checksum(self._view, 1), "widths": cost}

    def length(self, opening: Pass, share: Share) -> int:
        batches, done = self._dealt(opening, share.count)
        return len(self._turns(batches, share)[done:])

    def jobs(self, threads: ThreadGroup, opening: Pass, share: Share) -> JobGroups:
        batches, done = self._dealt(opening, share.count)
        if self._even and len(batches) % share.count:
            warnings.warn(
                f"there are too few rows to give {share.count} ranks the same number of batches, "
                "so some rows repeat; set drop_last=True or even_batches=False to prevent it",
                stacklevel=3,
            )
        return iter([self._jobs(batches, share, done)])

    def _jobs(self, batches: Batches, share: Share, done: int) -> Iterator[Job]:
        start = int(batches.offsets[0])
        for step, turn in enumerate(self._turns(batches, share)[done:], done + 1):
            place = {"start": start, "world_size": share.count, "steps": step}
            yield Job(self._view, batches[turn % len(batches)], start + turn, place)

    def _turns(self, batches: Batches, share: Share) -> range:
        """The numbers of a rank's batches. One past the last is a repeat."""
        short = -len(batches) % share.count if self._even else 0
        return range(share.index, len(batches) + short, share.count)

    def _dealt(self, opening: Pass, ranks: int) -> tuple[Batches, int]:
        """The batches for the ranks to take in turn, and how many each has already taken."""
        whole = self._epochs.batches(opening.epoch)
        place = opening.place or {"start": 0, "world_size": ranks, "steps": 0}
        batches = self._from(whole, place["start"], place["world_size"])
        if place["world_size"] == ranks:
            return batches, place["steps"]
        taken = min(place["steps"] * place["world_size"], len(batches))
        return self._from(whole, int(batches.offsets[taken]), ranks), 0

    def _from(self, whole: Batches, start: int, ranks: int) -> Batches:
        batches = _dealing.remainder(whole, start)
        return _dealing.evened(batches, ranks, self._batching.drop_last) if self._even else batches


class StreamSchedule:
    def __init__(
        self, root: Node, tallies: dict[Node, Any], batching: Batching, cost: Callable[[View], Cost]
    ) -> None:
        self._root, self._tallies, self._batching, self._cost = root, tallies, batching, cost

    def identity(self, share: Share) -> dict[str, Any]:
        return {**self._identity, "rank": share.index, "world_size": share.count}

    @cached_property
    def _identity(self) -> dict[str, Any]:
        return self._root.identity()

    def length(self, opening: Pass, share: Share) -> int:
        raise TypeError("a Loader over a Stream has no len()")

    def jobs(self, threads: ThreadGroup, opening: Pass, share: Share) -> JobGroups:
        place = opening.place or {"from": None, "before": 0, "steps": 0}
        context = Context(threads, opening.epoch, share, self._tallies)
        cursor = Cursor(self._root, context, place["from"])
        before, done = place["before"], place["steps"]
        while not cursor.at_end:
            seed = _native.mix([self._batching.seed, opening.epoch, share.index, before])
            view, batches, rows = self._next_batches(cursor, seed)
            yield self._jobs(view, batches, cursor.place, before, max(0, done - before))
            cursor.advance(rows)
            before += len(batches)

    @staticmethod
    def _jobs(view: View, batches: Batches, origin: Any, before: int, done: int) -> Iterator[Job]:
        for index in range(done, len(batches)):
            place = {"from": origin, "before": before, "steps": before + index + 1}
            yield Job(view, batches[index], before + index, place)

    def _next_batches(self, cursor: Cursor, seed: int) -> tuple[View, Batches, int]:
        """Some rows, the batches to make of them, and how many rows that uses up."""
        batching = self._batching
        wanted = _BATCHES_GROUPED if batching.group_by_length else 1
        rows = wanted * (1 if batching.max_tokens else batching.batch_size or 1)
        while True:
            view = cursor.peek(rows, whole_windows=True)
            cost = self._cost(view)
            batches = batching.cut(cost, view.positions(range(len(view))), view.describe_position)
            is_last = len(view) < rows
            if not is_last and len(batches[len(batches) - 1]) != batching.batch_size:
                batches = batches.first(len(batches) - 1)  # rows yet to come may belong in it
            if is_last or len(batches) >= wanted:
                break
            rows = len(view) * 5 // 4 + 1
        if batching.group_by_length and not is_last:
            batches = batches.first(wanted)
        used = int(batches.offsets[-1])
        if is_last and batching.drop_last:
            batches = batching.without_short_end(batches)
        if batching.group_by_length:
            batches = batching.group(cost, batches.order[: batches.offsets[-1]], seed)
        return view, batches, used

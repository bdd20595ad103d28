"""The batches that one rank is to build in one pass, over a Dataset or over a Stream."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from padwise import _native
from padwise._batching import Batching, Plan
from padwise._cached import cached_property
from padwise._collator import Cost
from padwise._dataset import Dataset
from padwise._errors import DataError
from padwise._loader import _dealing
from padwise._progress import Pass, checksum, dataset_checksum
from padwise._source import Integers
from padwise._stream import Stream
from padwise._stream._shares import Share
from padwise._stream._windows import Cursor
from padwise._threads import Crew

# Over a stream, lengths are grouped among the rows that would fill this many batches ungrouped.
_BATCHES_GROUPED = 128


class Job(NamedTuple):
    data: Dataset
    rows: Integers
    key: int
    """Differs between the batches of a rank's epoch, and stays the same after a resume."""
    place: dict[str, Any]
    """Where to go on from once this batch is handed out."""


# Runs of jobs. Going on to the next run may wait for data; going on within one never does.
Runs = Iterator[Iterator[Job]]


class DatasetSchedule:
    def __init__(self, data: Dataset, batching: Batching, cost: Cost, even: bool) -> None:
        self._data, self._batching, self._cost, self._even = data, batching, cost, even
        self._planned: tuple[int, Plan] | None = None
        if batching.max_tokens is not None:
            self._plan(0)  # a row over the budget should not wait for the first pass to be found

    def identity(self, share: Share) -> dict[str, Any]:
        return self._identity

    @cached_property
    def _identity(self) -> dict[str, Any]:
        widths, multiple, summed = self._cost
        cost = [checksum(widths), multiple, summed] if self._batching.needs_lengths else None
        return {"data": dataset_checksum(self._data), "widths": cost}

    def length(self, opening: Pass, share: Share) -> int:
        plan, done = self._dealt(opening, share.count)
        return len(self._turns(plan, share)[done:])

    def runs(self, crew: Crew, opening: Pass, share: Share) -> Runs:
        plan, done = self._dealt(opening, share.count)
        if self._even and len(plan) % share.count:
            warnings.warn(
                f"there are too few rows to give {share.count} ranks the same number of batches, "
                "so some rows repeat; set drop_last=True or even_batches=False to prevent it",
                stacklevel=3,
            )
        return iter([self._jobs(plan, share, done)])

    def _jobs(self, plan: Plan, share: Share, done: int) -> Iterator[Job]:
        start, batches = int(plan.offsets[0]), len(plan)
        for step, turn in enumerate(self._turns(plan, share)[done:], done + 1):
            place = {"start": start, "world_size": share.count, "steps": step}
            yield Job(self._data, plan[turn % batches], start + turn, place)

    def _turns(self, plan: Plan, share: Share) -> range:
        """The numbers of a rank's batches. One past the end of the plan is a repeat."""
        short = -len(plan) % share.count if self._even else 0
        return range(share.index, len(plan) + short, share.count)

    def _dealt(self, opening: Pass, ranks: int) -> tuple[Plan, int]:
        """The batches for the ranks to take in turn, and how many each has already taken."""
        whole = self._plan(opening.epoch)
        place = opening.place or {"start": 0, "world_size": ranks, "steps": 0}
        plan = self._from(whole, place["start"], place["world_size"])
        if place["world_size"] == ranks:
            return plan, place["steps"]
        taken = min(place["steps"] * place["world_size"], len(plan))
        return self._from(whole, int(plan.offsets[taken]), ranks), 0

    def _from(self, whole: Plan, start: int, ranks: int) -> Plan:
        plan = _dealing.remainder(whole, start)
        return _dealing.evened(plan, ranks, self._batching.drop_last) if self._even else plan

    def _plan(self, epoch: int) -> Plan:
        if self._planned is None or self._planned[0] != epoch:
            self._planned = epoch, self._batching.plan(self._cost, epoch)
        return self._planned[1]


class StreamSchedule:
    def __init__(self, stream: Stream, batching: Batching, cost: Callable[[Dataset], Cost]) -> None:
        self._stream, self._batching, self._cost = stream, batching, cost

    def identity(self, share: Share) -> dict[str, Any]:
        return {**self._identity, "rank": share.index, "world_size": share.count}

    @cached_property
    def _identity(self) -> dict[str, Any]:
        return self._stream._identity()

    def length(self, opening: Pass, share: Share) -> int:
        raise TypeError("a Loader over a Stream has no len()")

    def runs(self, crew: Crew, opening: Pass, share: Share) -> Runs:
        place = opening.place or {"from": None, "before": 0, "steps": 0}
        cursor = Cursor(self._stream._opener(crew, opening.epoch, share), place["from"])
        before, done = place["before"], place["steps"]
        while not cursor.at_end:
            seed = _native.mix([self._batching.seed, opening.epoch, share.index, before])
            data, plan, rows = self._next_batches(cursor, seed)
            yield self._jobs(data, plan, cursor.position, before, max(0, done - before))
            cursor.advance(rows)
            before += len(plan)

    @staticmethod
    def _jobs(data: Dataset, plan: Plan, position: Any, before: int, done: int) -> Iterator[Job]:
        for index in range(done, len(plan)):
            place = {"from": position, "before": before, "steps": before + index + 1}
            yield Job(data, plan[index], before + index, place)

    def _next_batches(self, cursor: Cursor, seed: int) -> tuple[Dataset, Plan, int]:
        """Some rows, the batches to make of them, and how many rows that uses up."""
        batching = self._batching
        wanted = _BATCHES_GROUPED if batching.group_by_length else 1
        rows = wanted * (1 if batching.max_tokens else batching.batch_size or 1)
        while True:
            data = cursor.peek(rows, whole_windows=True)
            cost = self._cost(data)
            _require_fit(data, cost, batching.max_tokens)
            plan = batching.cut(cost, np.arange(len(data), dtype=np.int64))
            is_last = len(data) < rows
            if not is_last and len(plan[len(plan) - 1]) != batching.batch_size:
                plan = plan.first(len(plan) - 1)  # rows yet to come may belong in it
            if is_last or len(plan) >= wanted:
                break
            rows = len(data) * 5 // 4 + 1
        if batching.group_by_length and not is_last:
            plan = plan.first(wanted)
        used = int(plan.offsets[-1])
        if is_last and batching.drop_last:
            plan = batching.without_short_end(plan)
        if batching.group_by_length:
            plan = batching.group(cost, plan.order[: plan.offsets[-1]], seed)
        return data, plan, used


def _require_fit(data: Dataset, cost: Cost, max_tokens: int | None) -> None:
    """Names a row that is over the budget by its place in the source, not in the window."""
    if max_tokens is None:
        return
    row = int(cost.widths.argmax())
    width = -(-int(cost.widths[row]) // cost.multiple) * cost.multiple
    if width > max_tokens:
        where = data._view.describe(int(data._view.source_rows([row])[0]))
        raise DataError(
            f"{where} takes {width} tokens, more than max_tokens={max_tokens} allows in a batch; "
            "raise max_tokens, or set truncation in the Collator"
        )

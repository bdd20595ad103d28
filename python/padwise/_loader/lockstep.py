"""Ends a pass over a stream on all ranks at the step where the first of them runs out of rows."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from padwise._loader import ranks
from padwise._loader.building import Built
from padwise._stream.policy import CURRENT, Policy
from padwise._util.messages import Warnings
from padwise._util.threads import ThreadGroup

#: A rank goes on reading a stream for this long, only to count the rows that are left over.
_SECONDS_TO_COUNT = 1.0
#: An epoch may leave this fraction of its rows unused, because shares never come out equal.
_SLACK = 0.02

_FAILED, _ENDED, _READY = range(3)


class LeftOver(NamedTuple):
    """The rows that a rank had not handed out when all stopped, or the sum over the ranks."""

    rows: float = 0
    #: The batches left after the first one, for each step of the epoch. A rank that stopped before
    #: its step 100 of 103 has 0.03.
    excess: float = 0.0
    #: Whether counting was cut short, so that there may be more than `rows`.
    is_more: float = False
    #: The fraction of its share, from 0 to 1, that the rank had not read.
    unread: float = 0.0


def in_step(
    batches: Iterator[Built],
    group: Any,
    quorum: AbstractContextManager[Callable[[], bool]],
    count_rest: Callable[[Built], LeftOver],
) -> Generator[Built, None, LeftOver]:
    """Yields `batches` for as long as every rank of `group` has one more.

    The ranks vote on that from the first step at which `quorum` finds them all taking part. The
    result is what they have left in all, as `count_rest` counts it from a first batch left over.
    """
    with quorum as are_all_present:
        while not are_all_present():
            if (batch := next(batches, None)) is None:
                return LeftOver()
            yield batch
        while True:
            try:
                batch = next(batches, None)
            except Exception:
                # The other ranks may be gone, and the original error matters more than the vote.
                with suppress(RuntimeError):
                    ranks.extremes(group, _FAILED)
                raise
            worst, best = ranks.extremes(group, _ENDED if batch is None else _READY)
            if worst == _FAILED:
                raise RuntimeError("another rank failed to load its batch; see its error")
            if batch is None or worst == _ENDED:
                break
            yield batch
    if best != _READY:
        return LeftOver()
    own = LeftOver() if batch is None else count_rest(batch)
    return LeftOver(*ranks.totals(group, *own))


def left_over(first: Built, rest: Iterator[Built], unread: float, threads: ThreadGroup) -> LeftOver:
    """Counts the rows that this rank has left after another ran out, for a limited time."""
    _, first_job = first
    rows, further, is_more = len(first_job.positions), 0, True
    deadline = time.monotonic() + _SECONDS_TO_COUNT
    # The source may be endless, or wait for ever. Its errors no longer matter.
    timer = threading.Timer(_SECONDS_TO_COUNT, threads.stop, [deadline])
    timer.start()
    with suppress(Exception):
        for _, job in rest:
            rows, further = rows + len(job.positions), further + 1
            if time.monotonic() > deadline:
                break
        else:
            is_more = time.monotonic() > deadline
    timer.cancel()
    return LeftOver(rows, further / first_job.cursor["steps"], is_more, unread)


def report(left: LeftOver, size: int, peers: int, policy: Policy, warnings: Warnings) -> None:
    """Raises if `size` ranks have many rows left over, and warns once if they have only a few."""
    amount = f"{left.rows / peers:,.0f} of their rows"
    if left.is_more:
        amount = f"at least {amount}, and up to about {left.unread / size:.0%} of the data,"
    message = (
        f"one rank ran out of rows, so all stopped, and the others had {amount} left over; "
        "a Loader over a Dataset gives every row, and so does even_batches=False"
    )
    # An epoch from an older state must end as it would have.
    if left.excess / size > _SLACK and policy is CURRENT:
        raise ValueError(message)
    if not warnings.given:
        warnings.once(message)

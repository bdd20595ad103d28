"""Deals an epoch's batches out to ranks.

Every rank makes the same plan, whatever the world size, and the ranks take its batches in turn.
What has been handed out is then always a prefix of the plan's rows, so a run can go on from there
with any number of ranks.
"""

import numpy as np

from padwise._batching import Plan
from padwise._source import Integers


def remainder(plan: Plan, start: int) -> Plan:
    """The batches that hold the rows from `start` on."""
    return Plan(plan.order, np.concatenate([[start], plan.offsets[plan.offsets > start]]))


def evened(plan: Plan, ranks: int, drop: bool) -> Plan:
    """A multiple of `ranks` batches, or as near to one as splitting can get."""
    over = len(plan) % ranks
    if not over:
        return plan
    if drop:
        return plan.first(len(plan) - over)
    return Plan(plan.order, _split_last(plan.offsets, over, ranks - over))


def _split_last(offsets: Integers, count: int, wanted: int) -> Integers:
    """Makes `wanted` more batches of the last `count`, or of earlier ones where it must."""
    sizes = np.diff(offsets)
    divisible = np.flatnonzero(sizes > 1)[::-1]
    enough = np.searchsorted(np.cumsum(sizes[divisible] - 1), wanted) + 1
    chosen = divisible[: max(enough, np.count_nonzero(divisible >= len(sizes) - count))]
    pieces = np.ones(len(chosen), np.int64)
    for _ in range(min(wanted, int(sizes[chosen].sum()) - len(chosen))):
        pieces[np.argmax(sizes[chosen] / pieces)] += 1
    cuts = [
        offsets[batch] + sizes[batch] * np.arange(1, parts) // parts
        for batch, parts in zip(chosen, pieces, strict=True)
    ]
    return np.sort(np.concatenate([offsets, *cuts]))

"""Deals an epoch's batches out to ranks.

Every rank cuts the same batches, whatever the world size, and the ranks take them in turn. What has
been handed out is then always a prefix of the epoch's rows, so a run can go on from there with any
number of ranks.
"""

import numpy as np

from padwise._loader._batching import Batches
from padwise._util import Integers


def remainder(batches: Batches, start: int) -> Batches:
    """The batches that hold the rows from `start` on."""
    return Batches(
        batches.order, np.concatenate([[start], batches.offsets[batches.offsets > start]])
    )


def evened(batches: Batches, ranks: int, drop: bool) -> Batches:
    """A multiple of `ranks` batches, or as near to one as splitting can get."""
    over = len(batches) % ranks
    if not over:
        return batches
    if drop:
        return batches.first(len(batches) - over)
    return Batches(batches.order, _split_last(batches.offsets, over, ranks - over))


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

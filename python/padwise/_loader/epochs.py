"""The batches of each epoch over one set of rows, and how they are dealt out to ranks.

Every rank cuts the same batches, whatever the world size, and the ranks take them in turn. What has
been handed out is then always a prefix of the epoch's rows, so a run can go on from there with any
number of ranks.
"""

import numpy as np

from padwise import _native
from padwise._collate.cost import TokenCosts
from padwise._loader.batching import Batches, Batching, row_sizes
from padwise._stream.policy import CURRENT, Policy
from padwise._util import Integers
from padwise._util.cached import cached_property


class Epochs:
    """Plans the batches of any epoch over one set of rows, and caches the latest plan."""

    def __init__(self, batching: Batching, costs: TokenCosts) -> None:
        self._batching, self._costs = batching, costs
        self._latest: tuple[tuple[int, int, int], Batches] | None = None

    @cached_property
    def count(self) -> int:
        """The number of batches in an epoch. Frameworks ask once, so epoch 0 sets it for all."""
        batching = self._batching
        if batching.batch_size and batching.max_tokens is None:
            return -(-batching.rows_kept(len(self._costs[0].widths)) // batching.batch_size)
        return len(self.batches(0, CURRENT))

    def batches(self, epoch: int, policy: Policy, ranks: int = 1) -> Batches:
        """Returns the batches of an epoch, ordered for steps of `ranks` batches."""
        batching = self._batching
        ranks = ranks if policy.balanced_steps and self.balances_steps else 1
        is_fitted = policy.equal_epochs and epoch > 0 and batching.max_tokens is not None
        key = epoch, is_fitted, ranks
        if self._latest is None or self._latest[0] != key:
            count, self._latest = self.count if is_fitted else 0, None
            batches = batching.epoch(self._costs, epoch)
            if is_fitted:
                batches = self._fitted(batches, count, _native.mix([batching.seed, epoch, 2]))
            if ranks > 1:
                batches = self._in_steps(batches, ranks, _native.mix([batching.seed, epoch, 3]))
            self._latest = key, batches
        return self._latest[1]

    @property
    def balances_steps(self) -> bool:
        """Whether the options call for giving the ranks batches of similar cost in each step."""
        return self._batching.group_by_length and self._batching.batch_size is not None

    def _fitted(self, batches: Batches, count: int, seed: int) -> Batches:
        """Recuts `batches` into exactly `count` batches, each still within the limits."""
        batching = self._batching
        has_all_rows = batches.offsets[-1] == len(self._costs[0].widths)
        if len(batches) > count and batching.drop_last and batching.batch_size and has_all_rows:
            # In this epoch, the short batch that `drop_last` should drop is not the last one.
            short = np.flatnonzero(batches.rows < batching.batch_size)[-1:]
            batches = batches.take(np.delete(np.arange(len(batches)), short))
        if len(batches) > count:
            batches = self._fewer(batches, count).shuffled(seed)
        if batches.offsets[-1] < count:  # `drop_last` has left too few rows to split.
            return batching.epoch(self._costs, 0).shuffled(seed)
        return _split(batches, count)

    def _fewer(self, batches: Batches, count: int) -> Batches:
        """Returns at most `count` batches, by regrouping no more of the last ones than it must.

        The number of regrouped batches is doubled until the result fits.
        """
        regrouped = len(batches) - count
        while regrouped < len(batches):
            regrouped = min(2 * regrouped, len(batches))
            kept = batches.first(len(batches) - regrouped)
            tight = self._tight(
                batches.order[kept.offsets[-1] : batches.offsets[-1]].astype(np.int64)
            )
            if len(kept) + len(tight) <= count:
                return kept.followed_by(tight)
        # No rule finds the fewest batches for every kind of cost, but epoch 0 is known to fit.
        return self._batching.epoch(self._costs, 0)

    def _tight(self, rows: Integers) -> Batches:
        """Cuts `rows` into few batches, by sorting padded rows or by packing joined ones."""
        batching, costs = self._batching, self._costs
        if not any(cost.joined for cost in costs):
            return batching.group(costs, rows)
        # Rows that are joined need no padding, so the only waste is at the end of each batch.
        room = max((batching.max_tokens or 0) // costs[0].multiple * costs[0].multiple, 1)
        _, packed, _, _ = _native.best_fit(row_sizes(costs)[rows].clip(1, room), room, "error", 0)
        return batching.cut(costs, rows[packed])

    def _in_steps(self, batches: Batches, ranks: int, seed: int) -> Batches:
        """Reorders the batches into shuffled steps, each of `ranks` batches of similar cost.

        The batches that are left over, too few for a step, come last.
        """
        longest = row_sizes(self._costs)[batches.order[batches.offsets[1:] - 1]]
        by_cost = np.argsort(longest * batches.rows, kind="stable")
        steps, over = divmod(len(batches), ranks)
        # The leftover batches are taken at a random position in the order of cost, so that
        # `drop_last` does not drop the same lengths every time.
        at = _native.mix([seed]) % (steps + 1) * ranks
        whole = np.delete(by_cost, slice(at, at + over)).reshape(steps, ranks)
        shuffled = whole[_native.permutation(steps, seed)]
        return batches.take(np.concatenate([shuffled.ravel(), by_cost[at : at + over]]))


def _split(batches: Batches, count: int) -> Batches:
    """Halves the batches with the most rows until there are `count`."""
    while len(batches) < count:
        rows = batches.rows
        largest = np.argsort(-rows, kind="stable")[: count - len(batches)]
        largest = largest[rows[largest] > 1]
        middles = batches.offsets[largest] + rows[largest] // 2
        batches = Batches(batches.order, np.sort(np.concatenate([batches.offsets, middles])))
    return batches


def batches_from(batches: Batches, start: int) -> Batches:
    """Returns the batches that hold the rows from index `start` of `batches.order` on."""
    return Batches(
        batches.order, np.concatenate([[start], batches.offsets[batches.offsets > start]])
    )


def evened(batches: Batches, ranks: int, drop: bool) -> Batches:
    """Returns a multiple of `ranks` batches, by dropping the last ones or else by splitting.

    For 4 ranks, 10 batches become 8 with `drop`, and 12 without. If there are too few rows to
    split, the result falls short of a multiple.
    """
    over = len(batches) % ranks
    if not over:
        return batches
    if drop:
        return batches.first(len(batches) - over)
    return Batches(batches.order, _split_last(batches.offsets, over, ranks - over))


def _split_last(offsets: Integers, count: int, wanted: int) -> Integers:
    """Returns offsets with `wanted` more batches, made by splitting the last `count` batches.

    Earlier batches are split too if those have too few rows.
    """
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

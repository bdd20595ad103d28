"""Decides which rows go into each batch, for both `BatchSampler` and `Loader`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padwise import _native
from padwise._collate.cost import TokenCosts
from padwise._errors import RowError
from padwise._schema.types import offsets_of
from padwise._util import Integers, arguments
from padwise._util.pickling import Picklable, Pickled

#: Row positions in batch order. An epoch that is sorted by length holds them in 32 bits, which
#: takes half the memory.
Order = Integers | NDArray[np.uint32]


@dataclass(frozen=True)
class Batches:
    """Batch `i` is the rows `order[offsets[i]:offsets[i + 1]]`."""

    order: Order
    offsets: Integers

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Integers:
        return np.asarray(self.order[self.offsets[index] : self.offsets[index + 1]], np.int64)

    @property
    def rows(self) -> Integers:
        """The number of rows in each batch."""
        return np.diff(self.offsets)

    def first(self, count: int) -> "Batches":
        return Batches(self.order, self.offsets[: count + 1])

    def take(self, chosen: Integers) -> "Batches":
        """Returns the batches with the numbers `chosen`, in that order."""
        offsets = offsets_of(self.rows[chosen])
        return Batches(_native.gather_runs(self.order, self.offsets, chosen), offsets)

    def shuffled(self, seed: int) -> "Batches":
        """Returns the same batches in random order."""
        return self.take(_native.permutation(len(self), seed))

    def followed_by(self, other: "Batches") -> "Batches":
        order: Any = np.concatenate(
            [self.order[: self.offsets[-1]], other.order.astype(self.order.dtype)]
        )
        return Batches(order, np.concatenate([self.offsets, self.offsets[-1] + other.offsets[1:]]))


@dataclass(frozen=True)
class Batching(Picklable):
    """The options that decide how rows are cut into batches."""

    _pickled = Pickled(
        "batching", "batch_size", "max_tokens", "shuffle", "seed", "group_by_length", "drop_last"
    )

    batch_size: int | None
    max_tokens: int | None
    shuffle: bool
    seed: int
    group_by_length: bool
    drop_last: bool

    @classmethod
    def checked(
        cls,
        batch_size: object,
        max_tokens: object,
        shuffle: object,
        seed: object,
        group_by_length: object,
        drop_last: object,
    ) -> "Batching":
        if batch_size is None and max_tokens is None:
            raise ValueError("give batch_size, max_tokens or both")
        return cls(
            arguments.optional_integer("batch_size", batch_size, 1),
            arguments.optional_integer("max_tokens", max_tokens, 1),
            arguments.flag("shuffle", shuffle),
            arguments.random_seed(seed),
            arguments.flag("group_by_length", group_by_length),
            arguments.flag("drop_last", drop_last),
        )

    def identity(self) -> dict[str, Any]:
        """Returns the options as a loader state stores them.

        A new option may get a key only when it is in use, or saved states would no longer match.
        """
        return {
            "batch_size": self.batch_size,
            "max_tokens": self.max_tokens,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "group_by_length": self.group_by_length,
            "drop_last": self.drop_last,
        }

    @property
    def needs_lengths(self) -> bool:
        return self.max_tokens is not None or self.group_by_length

    @property
    def is_random(self) -> bool:
        """Whether the seed and the epoch decide the order of a dataset's rows."""
        return self.shuffle or self.group_by_length

    def has_large_rows(self, costs: TokenCosts) -> bool:
        """Returns whether a row with several axes is over `max_tokens` even in a batch alone."""
        limit = self.max_tokens
        return bool(limit and any(cost.axes for cost in costs) and (row_sizes(costs) > limit).any())

    def rows_kept(self, rows: int) -> int:
        """Returns how many of `rows` are left to batch, if `drop_last` can be applied up front.

        That needs a fixed batch size: 10 rows in batches of 4 leave 8. Otherwise all are left.
        """
        if self.drop_last and self.batch_size and self.max_tokens is None:
            return rows - rows % self.batch_size
        return rows

    def epoch(self, costs: TokenCosts, epoch: int) -> Batches:
        """Returns the batches of one epoch. Under `max_tokens`, their number can vary by epoch."""
        rows, seed = len(costs[0].widths), _native.mix([self.seed, epoch, 0])
        # Rows are dropped before any sorting, or the longest rows would be dropped in every epoch.
        kept = self.rows_kept(rows)
        if self.group_by_length:
            batches = self.cut(costs, _native.shuffled_by_size(sort_keys(costs), kept, seed))
            batches = batches.shuffled(_native.mix([self.seed, epoch, 1]))
        else:
            order = (
                _native.permutation(rows, seed) if self.shuffle else np.arange(rows, dtype=np.int64)
            )
            batches = self.cut(costs, order[:kept])
        return self.without_short_end(batches) if self.drop_last else batches

    def cut(
        self, costs: TokenCosts, order: Order, describe: Callable[[int], str] = "row {}".format
    ) -> Batches:
        """Cuts `order` into batches of consecutive rows, each as large as the limits allow."""
        if self.max_tokens is None:
            starts = np.arange(0, len(order), self.batch_size, dtype=np.int64)
            return Batches(order, np.append(starts, len(order)))
        try:
            offsets = _native.cut_batches(costs, order, self.batch_size, self.max_tokens)
        except RowError as error:
            raise error.named(describe) from None
        return Batches(order, offsets)

    def group(self, costs: TokenCosts, order: Order) -> Batches:
        """Sorts the rows in `order` from shortest to longest, and cuts them into batches."""
        return self.cut(costs, order[np.argsort(sort_keys(costs)[order], kind="stable")])

    def without_short_end(self, batches: Batches) -> Batches:
        """Returns `batches` without the last one, if that has fewer than `batch_size` rows."""
        if len(batches) and self.batch_size and len(batches[len(batches) - 1]) < self.batch_size:
            return batches.first(len(batches) - 1)
        return batches


def row_sizes(costs: TokenCosts) -> Integers:
    """Returns the size of each row alone, summed over the columns that count."""
    sizes = costs[0].sizes
    for cost in costs[1:]:
        sizes = sizes + cost.sizes
    return sizes


def sort_keys(costs: TokenCosts) -> Integers:
    """Returns a key for each row that rises with its size, and is equal only for equal shapes.

    For example, rows of 2 by 6 and of 3 by 4 tokens get different keys. So the sorted rows are cut
    at the same offsets, however ties are ordered.
    """
    keys = row_sizes(costs)
    axes = [axis for cost in costs for axis in (cost.widths, *cost.axes)]
    for axis in axes if len(axes) > 1 else ():
        keys = _ranks(_ranks(keys) * (int(axis.max(initial=0)) + 1) + axis)
    return keys


def _ranks(values: Integers) -> Integers:
    """Returns the dense rank of each value: `[30, 10, 30]` gives `[1, 0, 1]`."""
    return np.asarray(np.unique(values, return_inverse=True)[1], np.int64)

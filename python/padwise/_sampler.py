"""A `batch_sampler` for torch's `DataLoader`, with token budgets and length grouping."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from padwise._batching import Batching, Plan
from padwise._collator import Cost
from padwise._errors import DataError
from padwise._progress import Progress, checksum
from padwise._source import Integers


class BatchSampler:
    """Yields the row indices of each batch, given the length of every row.

    Args:
        lengths: One length a row, such as `Dataset.lengths()`.
        batch_size: The most rows in a batch.
        max_tokens: The most that rows times the longest row may come to.
        shuffle: Put the rows in a new order each epoch.
        seed: With the epoch, fixes every random choice.
        group_by_length: Put like lengths together, and the batches in random order.
        drop_last: Leave out the last batch if it has fewer than `batch_size` rows.

    It yields the same batches on every rank, for `accelerate` to share out.
    """

    __module__ = "padwise"

    def __init__(
        self,
        lengths: ArrayLike,
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        group_by_length: bool = False,
        drop_last: bool = False,
    ) -> None:
        self._batching = Batching.checked(
            batch_size, max_tokens, shuffle, seed, group_by_length, drop_last
        )
        self._cost = Cost(_checked_lengths(lengths), 1, False)
        self._setup = {"lengths": checksum(self._cost.widths), **asdict(self._batching)}
        self._progress = Progress()
        self._planned = 0, self._batching.plan(self._cost, 0)

    @property
    def batch_size(self) -> int | None:
        """The size of every batch but the last, or None if sizes can differ before that.

        Given a number, `accelerate` discards each step that ends in a batch of another size.
        """
        return None if self._batching.needs_lengths else self._batching.batch_size

    @property
    def drop_last(self) -> bool:
        return self._batching.drop_last

    @property
    def sampler(self) -> "BatchSampler":
        """Where `accelerate` and Lightning look for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. Otherwise each pass is one more than the last."""
        self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place of the next batch not yet yielded."""
        return self._progress.state(self._setup)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from where `state` was taken."""
        self._progress.load(state, self._setup)

    def __len__(self) -> int:
        opening = self._progress.current
        return len(self._plan(opening.epoch)) - (opening.place or 0)

    def __iter__(self) -> Iterator[list[int]]:
        # StatefulDataLoader takes a state between this call and the first batch.
        self._progress.leave()
        return self._batches()

    def _batches(self) -> Iterator[list[int]]:
        with self._progress.begin() as (opening, reach):
            plan = self._plan(opening.epoch)
            for index in range(opening.place or 0, len(plan)):
                reach(index + 1)
                yield plan[index].tolist()

    def _plan(self, epoch: int) -> Plan:
        if self._planned[0] != epoch:
            self._planned = epoch, self._batching.plan(self._cost, epoch)
        return self._planned[1]


def _checked_lengths(lengths: ArrayLike) -> Integers:
    given = np.asarray(lengths)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise TypeError("lengths must be one integer for each row, such as Dataset.lengths()")
    checked = given.astype(np.int64)
    if (checked < 0).any():
        row = int(np.argmax(checked < 0))
        raise DataError(f"row {row} cannot have the length {given[row]}")
    return checked

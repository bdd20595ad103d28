"""A `batch_sampler` for torch's `DataLoader`, with token budgets and length grouping."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from padwise._collate.cost import TokenCost
from padwise._data.checksums import checksum
from padwise._errors import DataError
from padwise._loader import frameworks
from padwise._loader.batching import Batching
from padwise._loader.epochs import Epochs
from padwise._loader.meeting import Meeting, can_meet
from padwise._loader.state import Pass, Progress
from padwise._util import Integers
from padwise._util.cached import cached_property
from padwise._util.optional import is_a
from padwise._util.pickling import Pickled, PublicObject


class BatchSampler(PublicObject):
    """Yields the row indices of each batch, given the length of every row.

    Args:
        lengths: The length of each row, such as `Dataset.lengths()`.
        batch_size: The most rows in a batch.
        max_tokens: The limit on a batch's number of rows times the length of its longest row.
        shuffle: Put the rows in a new order each epoch.
        seed: With the epoch, fixes every random choice.
        group_by_length: Put similar lengths together, and the batches in random order.
        drop_last: Leave out the last batch if it has fewer than `batch_size` rows.

    It yields the same batches on every rank, for `accelerate` to share out.

    Example:
        >>> list(padwise.BatchSampler([2, 1, 3, 1], max_tokens=4))
        [[0, 1], [2], [3]]
    """

    __module__ = "padwise"
    _pickled = Pickled("batch sampler", "_batching", "_lengths", "_progress")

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
        _refuse_sampler(lengths)
        self._batching = Batching.checked(
            batch_size, max_tokens, shuffle, seed, group_by_length, drop_last
        )
        self._lengths = _checked_lengths(lengths)
        self._progress = Progress()
        # Counting the batches now makes a row over the budget fail here, not in the first pass.
        len(self)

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
        """The object on which `accelerate` and Lightning look for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. By default, each pass takes the following epoch."""
        self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state from which to resume at the next batch not yet yielded."""
        return self._progress.state(lambda _: self._setup)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from where `state` was taken."""
        self._progress.load(state, lambda _: self._setup)

    def __len__(self) -> int:
        """Returns the number of batches in a whole epoch, which is the same for all epochs."""
        return self._epochs.count

    def __iter__(self) -> Iterator[list[int]]:
        # StatefulDataLoader takes a state between this call and the first batch.
        self._progress.leave()
        return self._batches()

    def _batches(self) -> Iterator[list[int]]:
        with self._progress.begin() as (opening, reach):
            batches = self._epochs.batches(opening.epoch, opening.policy)
            indices: Iterator[int] = iter(range(opening.cursor or 0, len(batches)))
            if frameworks.is_accelerate_splitting() and can_meet():
                indices = self._meet(opening).watching(indices)
            for index in indices:
                reach(index + 1)
                yield batches[index].tolist()
        if opening.cursor == len(batches) and frameworks.is_lightning_starting():
            # Workers begin this pass before Lightning says that it has gone on to the next epoch.
            yield from self._batches()

    def _meet(self, opening: Pass) -> Meeting:
        terms = {**self._setup, "epoch": opening.epoch}
        if not self._batching.is_random:
            del terms["seed"], terms["epoch"]
        remedy = (
            "accelerate takes each rank's share of a BatchSampler, so give every rank the same "
            "lengths, options, seed and set_epoch()"
        )
        return Meeting(None, terms, remedy)

    @cached_property
    def _epochs(self) -> Epochs:
        return Epochs(self._batching, [TokenCost(self._lengths)])

    @cached_property
    def _setup(self) -> dict[str, Any]:
        return {"lengths": checksum(self._lengths), **self._batching.identity()}


def _refuse_sampler(lengths: object) -> None:
    """Raises if `lengths` is a torch sampler.

    Lightning passes its own sampler as the first argument when it rebuilds a batch sampler.
    """
    if is_a(lengths, "torch.utils.data", "Sampler"):
        raise TypeError(
            f"BatchSampler takes the lengths of rows, not a {type(lengths).__name__}, so Lightning "
            "cannot rebuild it for several ranks or for predicting; give it a padwise.Loader, "
            "which has the same options, in place of the DataLoader"
        )


def _checked_lengths(lengths: ArrayLike) -> Integers:
    given = np.asarray(lengths)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise TypeError("lengths must be one integer for each row, such as Dataset.lengths()")
    checked = given.astype(np.int64)
    if checked.min(initial=0) < 0:
        row = int(np.argmax(checked < 0))
        raise DataError(f"row {row} cannot have the length {given[row]}")
    return checked

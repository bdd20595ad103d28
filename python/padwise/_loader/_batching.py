"""Which rows meet in a batch. `BatchSampler` and `Loader` both plan with this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from padwise import _native
from padwise._collate._recipe import Cost
from padwise._errors import RowError
from padwise._util import Integers, _arguments


@dataclass(frozen=True)
class Batches:
    """Batch `i` is the rows `order[offsets[i]:offsets[i + 1]]`."""

    order: Integers
    offsets: Integers

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Integers:
        return self.order[self.offsets[index] : self.offsets[index + 1]]

    def first(self, count: int) -> "Batches":
        return Batches(self.order, self.offsets[: count + 1])

    def shuffled(self, seed: int) -> "Batches":
        """The same batches in random order."""
        chosen = _native.permutation(len(self), seed)
        sizes = np.diff(self.offsets)[chosen]
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        positions = np.repeat(self.offsets[chosen] - offsets[:-1], sizes)
        positions += np.arange(len(positions))
        return Batches(self.order[positions], offsets)


@dataclass(frozen=True)
class Batching:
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
            _arguments.optional_integer("batch_size", batch_size, 1),
            _arguments.optional_integer("max_tokens", max_tokens, 1),
            _arguments.flag("shuffle", shuffle),
            _arguments.random_seed(seed),
            _arguments.flag("group_by_length", group_by_length),
            _arguments.flag("drop_last", drop_last),
        )

    def identity(self) -> dict[str, Any]:
        """Its keys in a state of version 1. A new option may appear only where it is in use."""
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

    def epoch(self, cost: Cost, epoch: int) -> Batches:
        """The batches of one epoch."""
        rows = len(cost.widths)
        if self.shuffle or self.group_by_length:
            order = _native.permutation(rows, _native.mix([self.seed, epoch, 0]))
        else:
            order = np.arange(rows, dtype=np.int64)
        if self.drop_last and self.batch_size and self.max_tokens is None:
            # Before any sorting, or the longest rows would be the ones dropped in every epoch.
            order = order[: rows - rows % self.batch_size]
        if self.group_by_length:
            batches = self.group(cost, order, _native.mix([self.seed, epoch, 1]))
        else:
            batches = self.cut(cost, order)
        return self.without_short_end(batches) if self.drop_last else batches

    def cut(
        self, cost: Cost, order: Integers, describe: Callable[[int], str] = "row {}".format
    ) -> Batches:
        """Batches of neighbours in `order`, each as large as the limits allow."""
        padding = {"multiple": cost.multiple, "joined": cost.joined}
        try:
            offsets = _native.cut_batches(
                cost.widths, order, self.batch_size, self.max_tokens, padding
            )
        except RowError as error:
            raise error.named(describe) from None
        return Batches(order, offsets)

    def group(self, cost: Cost, order: Integers, seed: int) -> Batches:
        """Batches of like lengths, in random order."""
        by_length = order[np.argsort(cost.widths[order], kind="stable")]
        return self.cut(cost, by_length).shuffled(seed)

    def without_short_end(self, batches: Batches) -> Batches:
        if len(batches) and self.batch_size and len(batches[len(batches) - 1]) < self.batch_size:
            return batches.first(len(batches) - 1)
        return batches


class Epochs:
    """The batches of any epoch over one set of rows. The latest are kept."""

    def __init__(self, batching: Batching, cost: Cost) -> None:
        self._batching, self._cost = batching, cost
        self._latest: tuple[int, Batches] | None = None

    def batches(self, epoch: int) -> Batches:
        if self._latest is None or self._latest[0] != epoch:
            self._latest = epoch, self._batching.epoch(self._cost, epoch)
        return self._latest[1]

"""Which rows meet in a batch. `BatchSampler` and `Loader` both plan with this."""

from dataclasses import dataclass

import numpy as np

from padwise import _arguments, _native
from padwise._collator import Cost
from padwise._source import Integers


@dataclass(frozen=True)
class Plan:
    """Batch `i` is the rows `order[offsets[i]:offsets[i + 1]]`."""

    order: Integers
    offsets: Integers

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Integers:
        return self.order[self.offsets[index] : self.offsets[index + 1]]

    def first(self, count: int) -> "Plan":
        return Plan(self.order, self.offsets[: count + 1])

    def shuffled(self, seed: int) -> "Plan":
        """The same batches in random order."""
        batches = _native.permutation(len(self), seed)
        sizes = np.diff(self.offsets)[batches]
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        places = np.repeat(self.offsets[batches] - offsets[:-1], sizes)
        places += np.arange(len(places))
        return Plan(self.order[places], offsets)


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

    @property
    def needs_lengths(self) -> bool:
        return self.max_tokens is not None or self.group_by_length

    def plan(self, cost: Cost, epoch: int) -> Plan:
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
            plan = self.group(cost, order, _native.mix([self.seed, epoch, 1]))
        else:
            plan = self.cut(cost, order)
        return self.without_short_end(plan) if self.drop_last else plan

    def cut(self, cost: Cost, order: Integers) -> Plan:
        """Batches of neighbours in `order`, each as large as the limits allow."""
        offsets = _native.cut_batches(
            cost.widths, order, self.batch_size, self.max_tokens, cost.multiple, cost.summed
        )
        return Plan(order, offsets)

    def group(self, cost: Cost, order: Integers, seed: int) -> Plan:
        """Batches of like lengths, in random order."""
        by_length = order[np.argsort(cost.widths[order], kind="stable")]
        return self.cut(cost, by_length).shuffled(seed)

    def without_short_end(self, plan: Plan) -> Plan:
        if len(plan) and self.batch_size and len(plan[len(plan) - 1]) < self.batch_size:
            return plan.first(len(plan) - 1)
        return plan

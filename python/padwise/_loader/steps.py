"""Groups a loader's batches into optimizer steps, and counts the targets of each on all ranks."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self, TypeVar

from padwise._errors import DataError
from padwise._loader import ranks
from padwise._schema.names import IGNORED_LABEL, LABELS
from padwise._stream.node import Share
from padwise._util.optional import initialized_distributed

T = TypeVar("T")


@dataclass(frozen=True)
class Steps:
    """The checked arguments of `Loader.steps`, and the ranks that take those steps together."""

    accumulate: int
    shifted: bool
    group: Any
    #: How many ranks of `group` take each share. It is None if this rank has all the data.
    peers: int | None

    @classmethod
    def on_ranks(
        cls, accumulate: int, shifted: bool, share: Share, group: Any, peers: int, is_even: bool
    ) -> Self:
        """Returns the steps of `share`, or raises if other ranks' targets cannot be counted."""
        size = ranks.group_size(group) if initialized_distributed() else 1
        if share.count * peers != size:
            raise ValueError(
                f"steps() counts the targets of all ranks, but world_size is {share.count} and the "
                f"process group has {size}; call torch.distributed.init_process_group first, and "
                "pass the ranks that train together as process_group in place of world_size"
            )
        if share.count > 1 and not is_even:
            raise ValueError("ranks take their steps together, so steps() needs even_batches=True")
        return cls(accumulate, shifted, group, peers if share.count > 1 else None)

    def begin(self) -> None:
        """Waits for all ranks, and raises if they would not take the same steps."""
        if self.peers and len(set(ranks.extremes(self.group, self.accumulate))) > 1:
            raise ValueError("accumulate differs between the ranks; give all of them the same")

    def grouped(self, items: Iterator[T]) -> Iterator[list[T]]:
        while step := list(islice(items, self.accumulate)):
            yield step

    def targets_in(self, batch: Any) -> int:
        labels = batch.get(LABELS) if isinstance(batch, Mapping) else None
        if labels is None or not hasattr(labels, "ndim"):
            raise DataError(
                f"steps() counts targets, so each batch needs a tensor {LABELS!r}; for a language "
                'model, use Collator(objective="causal")'
            )
        # A row with a single label is classified, and no loss shifts that.
        scored = labels[..., 1:] if self.shifted and labels.ndim > 1 else labels
        return int((scored != IGNORED_LABEL).sum())

    def total(self, targets: Iterable[int]) -> int:
        """Returns the sum of this rank's `targets` and those of the other shares."""
        own = sum(targets)
        return round(ranks.totals(self.group, own)[0] / self.peers) if self.peers else own

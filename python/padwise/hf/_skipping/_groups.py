"""The layout in groups: a few narrower calls, for a model that mixes tokens outside attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padwise._models.observer import pad_id
from padwise._schema.names import ATTENTION_MASK, INPUT_IDS, POSITION_IDS
from padwise._util import Integers
from padwise.hf._skipping._blocks import grouped
from padwise.hf._skipping._layout import (
    POOLED,
    POOLS_PADDING,
    Arguments,
    CannotLayOut,
    Cost,
    gathered,
    joined_outputs,
)
from padwise.hf._skipping._patch import passed_through, uncompiled
from padwise.hf._skipping._rows import Rows, upload
from padwise.hf._skipping._tensors import Spread, with_entries


class PaddedGroup(NamedTuple):
    #: For each place of the call, its place in the batch.
    sources: Integers
    is_real: NDArray[np.bool_]


@dataclass(frozen=True)
class Groups:
    rows: Rows
    groups: Sequence[PaddedGroup]
    #: Whether to pass each token's column in the batch as its position.
    passes_columns: bool = False

    description = "grouping rows of like lengths"

    @classmethod
    def of_rows(cls, rows: Rows, cost: Cost, passes_columns: bool) -> Self:
        """Cuts from each group of rows the columns in which they all have padding."""
        if not rows.is_real.any(1).all():
            raise CannotLayOut("a batch has a row that is all padding")
        ends = rows.width - rows.is_real[:, ::-1].argmax(1)
        spans = ends - rows.is_real.argmax(1) if rows.pads_left else ends
        groups = []
        for members in grouped(np.arange(len(ends)), spans, *cost):
            width = spans[members].max()
            firsts = np.maximum(ends[members] - width, 0) + members * rows.width
            sources = firsts[:, None] + np.arange(width)
            groups.append(PaddedGroup(sources, rows.is_real.take(sources)))
        return cls(rows, groups, passes_columns)

    @classmethod
    def of_documents(cls, rows: Rows, cost: Cost) -> Self:
        """Makes a row of each packed document. If a call costs nothing, none of them is padded."""
        groups = []
        for members in grouped(np.arange(len(rows.lengths)), rows.lengths, *cost):
            columns, lengths = np.arange(rows.lengths[members].max()), rows.lengths[members, None]
            tokens = rows.starts[members, None] + np.minimum(columns, lengths - 1)
            groups.append(PaddedGroup(rows.places[tokens], columns < lengths))
        return cls(rows, groups)

    @property
    def size(self) -> int:
        return sum(group.sources.size for group in self.groups)

    def cost(self, cost: Cost) -> float:
        return sum(cost.of(*group.sources.shape) for group in self.groups)

    @passed_through
    def run(self, module: Any, forward: Callable[..., Any], arguments: Arguments) -> Any:
        """Returns what `forward(**arguments)` does, with zeros at padded places and no cache."""
        calls, spread, order = self._gather(module, arguments)
        outputs = []
        for call in calls:
            outputs.append(forward(**call))
        return self._put_back(outputs, spread, order)

    @uncompiled
    def _gather(self, module: Any, arguments: Arguments) -> tuple[list[Arguments], Spread, Tensor]:
        rows, groups = self.rows, self.groups
        sources = np.concatenate([group.sources.ravel() for group in groups])
        real = np.flatnonzero(np.concatenate([group.is_real.ravel() for group in groups]))
        # A pooler reads the first column of each row of the batch.
        firsts = np.concatenate([group.sources[:, 0] for group in groups])
        pooled = firsts.argsort()[np.sort(firsts) % rows.width == 0]
        order, *uploaded = upload(
            [
                pooled,
                *(array for group in groups for array in group),
                *Spread.indices(rows, real[sources[real].argsort()]),
            ],
            rows.device,
        )
        calls = []
        for number in range(len(groups)):
            places, is_real = uploaded[2 * number : 2 * number + 2]
            call = gathered(module, arguments, rows, places)
            if rows.is_packed:
                call[ATTENTION_MASK] = is_real
                if (ids := call.get(INPUT_IDS)) is not None:
                    call[INPUT_IDS] = ids.masked_fill(is_real == 0, pad_id(module.config))
            if self.passes_columns:
                call[POSITION_IDS] = places % rows.width
            calls.append(call)
        return calls, Spread(rows, *uploaded[2 * len(groups) :]), order

    @uncompiled
    def _put_back(self, outputs: list[Any], spread: Spread, order: Tensor) -> Any:
        shapes = [torch.Size(group.sources.shape) for group in self.groups]
        restored = joined_outputs(outputs, shapes, spread)
        if POOLED in outputs[0] and len(order) == len(self.rows.is_real):
            pooled = torch.cat([output[POOLED] for output in outputs])
            restored[POOLED] = pooled[order.to(pooled.device)]
        elif POOLED in outputs[0]:
            raise CannotLayOut(POOLS_PADDING)
        return with_entries(outputs[0], restored)

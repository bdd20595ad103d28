"""The two ways to lay a padded batch out tightly, and what each costs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padwise import _native
from padwise._util import Integers


class CannotLayOut(Exception):
    """Says why a call has to be computed as before."""


@dataclass(frozen=True)
class Rows:
    """Where the real tokens of a padded batch are."""

    mask: Tensor
    is_real: NDArray[np.bool_]
    lengths: Integers

    @classmethod
    def of(cls, attention_mask: Tensor) -> Self:
        """Waits for the device."""
        mask = attention_mask != 0
        is_real = mask.cpu().numpy()
        return cls(mask, is_real, is_real.sum(1, dtype=np.int64))

    @property
    def width(self) -> int:
        return self.mask.shape[1]

    @property
    def is_padded(self) -> bool:
        return not self.is_real.all()

    @property
    def pads_left(self) -> bool:
        return not self.is_real[:, 0].all()

    @property
    def starts(self) -> Integers:
        """The column of each row's first token."""
        return self.width - self.lengths if self.pads_left else np.zeros_like(self.lengths)

    @property
    def places(self) -> Tensor:
        """Of the real tokens, in the flattened batch."""
        return torch.from_numpy(np.flatnonzero(self.is_real)).to(self.mask.device)

    def check_plain(self) -> None:
        if not self.lengths.all():
            raise CannotLayOut("a batch has a row that is all padding")
        columns = np.arange(self.width) - self.starts[:, None]
        is_inside = (columns >= 0) & (columns < self.lengths[:, None])
        if not np.array_equal(is_inside, self.is_real):
            raise CannotLayOut("a batch is padded on both sides, or its mask has holes")


class Cost(NamedTuple):
    """Of a call, in tokens: `CallCost` in rust/core/src/grouping.rs."""

    fixed: float
    per_pair: float

    @classmethod
    def on(cls, device: torch.device, hidden_size: int) -> Self:
        # A token takes 24 H^2 operations in a layer, and a pair 4 H.
        per_pair = 1 / (6 * hidden_size)
        if device.type == "cpu":
            return cls(48, per_pair)
        # An accelerator could compute this many tokens while the kernels of a call are launched.
        return cls(max(256, 3e9 / hidden_size**2), per_pair)

    def of(self, rows: int, width: int) -> float:
        return self.fixed + rows * width * (1 + self.per_pair * width)


#: How a model numbers its tokens when it is given no positions: by their columns, by counting the
#: real ones, or by counting on from its pad id.
Positions = Literal["columns", "counted", "after pad id"]


class Method(NamedTuple):
    """One way to lay batches out, which a probe can try on a model."""

    #: Whether rows are packed into fewer, or else sorted into groups of like lengths.
    folds: bool
    #: What to pass as `position_ids`, if anything.
    positions: Positions | None


@dataclass(frozen=True)
class Call:
    #: For each place of the call, its place in the flattened batch.
    sources: Integers
    #: Whether the output at that place is wanted.
    is_real: NDArray[np.bool_]


@dataclass(frozen=True)
class Layout:
    rows: Rows
    method: Method
    calls: Sequence[Call]

    @classmethod
    def groups(cls, rows: Rows, method: Method, cost: Cost) -> Self:
        order = np.argsort(rows.lengths, kind="stable")
        bounds = _native.group_by_length(rows.lengths[order], *cost)
        calls = []
        for members in np.split(order, bounds[1:-1]):
            width = rows.lengths[members[-1]]
            columns = np.arange(width) + (rows.width - width if rows.pads_left else 0)
            sources = members[:, None] * rows.width + columns
            calls.append(Call(sources, rows.is_real.take(sources)))
        return cls(rows, method, calls)

    @classmethod
    def fold(cls, rows: Rows, method: Method, width: int) -> Self:
        _, order, _, sizes = _native.best_fit(rows.lengths, width, "error", 0)
        lengths, is_real = rows.lengths[order], np.arange(width) < sizes[:, None]
        shifts = order * rows.width + rows.starts[order] - (np.cumsum(lengths) - lengths)
        tokens = np.repeat(shifts, lengths) + np.arange(lengths.sum())
        # What is left of each row is filled with some real token, as one more document.
        sources = np.full(is_real.shape, tokens[0])
        sources[is_real] = tokens
        return cls(rows, method, [Call(sources, is_real)])

    @property
    def size(self) -> int:
        return sum(call.sources.size for call in self.calls)

    def cost(self, cost: Cost) -> float:
        return sum(cost.of(*call.sources.shape) for call in self.calls)

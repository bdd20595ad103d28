"""What the ways to lay out a batch have in common: their cost, and the positions of tokens."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from padwise._schema.names import (
    CU_SEQ_LENS,
    INPUT_IDS,
    MAX_LENGTHS,
    POSITION_IDS,
    SEQ_IDX,
    USE_CACHE,
)
from padwise._util import Integers
from padwise.hf._skipping._rows import Rows

Arguments = dict[str, Any]

HIDDEN, POOLED = "last_hidden_state", "pooler_output"
POOLS_PADDING = (
    "its pooler reads the first column, and rows have padding to their left; pad on the right"
)
#: A batch is left alone unless a layout costs at most this share of it.
WORTHWHILE = 0.9


class CannotLayOut(Exception):
    """Says why a call has to be computed as the unpatched model does."""


class Cost(NamedTuple):
    """What a call costs, in tokens. It mirrors `CallCost` in rust/core/src/grouping.rs."""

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


def hidden_size_of(config: Any) -> int:
    """Returns the size that costs are estimated with, which is a usual one if none is named."""
    return getattr(config, "hidden_size", None) or 1024


#: How a model numbers its tokens: as the call says, by their columns, by counting the real ones, or
#: as RoBERTa does, by counting those that are not its pad id from that id on.
Positions = Literal["given", "columns", "counted", "after pad id"]


def positions_of(rows: Rows, rule: Positions, pad_id: int) -> Integers:
    """Returns the position of each place. In a pack, each document is numbered as if alone."""
    if rule == "given":
        return rows.values[POSITION_IDS]
    first = pad_id + 1 if rule == "after pad id" else 0
    if rows.is_packed:
        positions = np.full(rows.is_real.size, first)
        positions[rows.places] += rows.offsets
        return positions
    if rule == "counted":
        return np.ravel(np.maximum(rows.is_real.cumsum(1) - 1, 0))
    if rule == "after pad id" and INPUT_IDS in rows.values:
        counts = rows.values[INPUT_IDS].reshape(rows.shape) != pad_id
        return (counts.cumsum(1) * counts + pad_id).ravel()  # type: ignore[no-any-return]
    return np.tile(np.arange(rows.width) + first, len(rows.is_real))


def gathered(module: Any, arguments: Arguments, rows: Rows, sources: Tensor) -> Arguments:
    """Returns the arguments for a call that has the tokens at the places `sources`."""

    def gather(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.shape[1:2] != rows.shape[1:]:
            return value
        by_place = value.expand(*rows.shape, *value.shape[2:]).flatten(0, 1)
        chosen = by_place.index_select(0, sources.flatten().to(value.device))
        return chosen.view(*sources.shape, *chosen.shape[1:])

    of_packs = (*CU_SEQ_LENS, *MAX_LENGTHS, SEQ_IDX)
    moved = {name: gather(value) for name, value in arguments.items() if name not in of_packs}
    if getattr(module.config, USE_CACHE, False) or USE_CACHE in arguments:
        moved[USE_CACHE] = False
    return moved


def joined_outputs(
    outputs: list[Any], shapes: list[torch.Size], put_back: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """Returns each output of some calls, other than the pooled one, in the shape of the batch.

    `put_back` takes a value for each token of the calls, end to end, and returns the batch.
    """

    def join(name: str, parts: list[Any]) -> Any:
        first = parts[0]
        if first is None:
            return None
        if isinstance(first, tuple | list):
            return type(first)(join(name, list(own)) for own in zip(*parts, strict=True))
        if isinstance(first, Tensor):
            pairs = list(zip(parts, shapes, strict=True))
            if all(part.dim() > 2 and part.shape[:2] == shape for part, shape in pairs):
                return put_back(_end_to_end([part.flatten(0, 1) for part in parts]))
            # A router's logits have one axis for all places.
            if all(part.dim() == 2 and len(part) == shape.numel() for part, shape in pairs):
                return put_back(_end_to_end(parts)).flatten(0, 1)
        raise CannotLayOut(f"its output {name!r} has no value for each token")

    if not isinstance(outputs[0], Mapping):
        raise CannotLayOut("its outputs have no names")
    names = [name for name in outputs[0] if name != POOLED]
    return {name: join(name, [output[name] for output in outputs]) for name in names}


def _end_to_end(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)

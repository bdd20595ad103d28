"""What a batch holds, as the host sees it. Reading it is a call's one wait for the device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padwise._errors import DataError
from padwise._models.door import may_be_packed
from padwise._schema.names import (
    ATTENTION_MASK,
    CU_SEQ_LENS,
    INPUT_IDS,
    LABELS,
    POSITION_IDS,
    TOKEN_TYPE_IDS,
)
from padwise._schema.types import offsets_of
from padwise._util import Integers

EMBEDS = "inputs_embeds"
BOUNDS = CU_SEQ_LENS[0]

_PER_TOKEN = (ATTENTION_MASK, INPUT_IDS, POSITION_IDS, TOKEN_TYPE_IDS, LABELS)


class PaddingKind(NamedTuple):
    """What a head could tell about a batch's padding, other than by its mask."""

    is_left: bool
    is_right: bool
    #: Whether it has other ids than the config's pad id, by which a classifier finds it.
    has_other_ids: bool


@dataclass(frozen=True)
class Rows:
    """Where the real tokens of a batch are, and which of them form a document.

    A *place* is an index into the flattened batch. Unless the batch is packed, each row that has
    tokens is one document.
    """

    #: The tensors that were read, by the name of their argument.
    tensors: Mapping[str, Tensor]
    #: Their values, with one for each place. The bounds of documents are not among them.
    values: Mapping[str, Integers]
    is_real: NDArray[np.bool_]
    #: The number of real tokens in each document.
    lengths: Integers
    device: torch.device
    #: The prefix trees that were planned for these rows, by the rule for their positions.
    trees: dict[object, tuple[Integers, Integers]] = field(default_factory=dict)

    @classmethod
    def read(cls, arguments: Mapping[str, Any], flag: Tensor | None = None) -> tuple[Self, bool]:
        """Returns the rows of a call that `tensors_of` accepts, and the value of `flag`."""
        tensors, tokens = tensors_of(arguments), _tokens_of(arguments)
        shape, device = tokens.shape[:2], tokens.device
        wanted = [*tensors.values(), *([] if flag is None else [flag])]
        joined = torch.cat([tensor.to(device, torch.int64).flatten() for tensor in wanted])
        ends = np.cumsum([tensor.numel() for tensor in wanted])
        *parts, rest = np.split(joined.cpu().numpy(), ends[: len(tensors)])
        read = dict(zip(tensors, parts, strict=True))
        bounds = read.pop(BOUNDS, None)
        values = {name: np.resize(part, shape.numel()) for name, part in read.items()}
        is_real = values.get(ATTENTION_MASK, np.ones(shape.numel())).reshape(shape) != 0
        if bounds is None and may_be_packed(arguments) and POSITION_IDS in values:
            bounds = np.flatnonzero(np.diff(values[POSITION_IDS], append=-1) <= 0) + 1
        return cls(tensors, values, is_real, _lengths(is_real, bounds), device), bool(rest.any())

    def are_those_of(self, arguments: Mapping[str, Any]) -> bool:
        same = (self.tensors.get(name) is tensor for name, tensor in tensors_of(arguments).items())
        return all(same) and _tokens_of(arguments).shape[:2] == self.is_real.shape

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.is_real.shape)

    @property
    def width(self) -> int:
        return self.shape[1]

    @cached_property
    def mask(self) -> Tensor:
        """This is `is_real` on the device."""
        if ATTENTION_MASK in self.tensors:
            return self.tensors[ATTENTION_MASK].expand(self.shape) != 0
        return torch.ones(self.shape, dtype=torch.bool, device=self.device)

    @cached_property
    def places(self) -> Integers:
        """The places of the real tokens."""
        return np.flatnonzero(self.is_real)

    @cached_property
    def starts(self) -> Integers:
        """For each document, the index of its first token in `places`."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def offsets(self) -> Integers:
        """How many columns each real token lies behind the first token of its document."""
        return self.places - np.repeat(self.places[self.starts], self.lengths)

    @cached_property
    def is_packed(self) -> bool:
        return len(self.lengths) > int(self.is_real.any(1).sum())

    @property
    def is_padded(self) -> bool:
        return len(self.places) < self.is_real.size

    @property
    def pads_left(self) -> bool:
        """Whether padding precedes any token, as a hole in the mask does too."""
        return bool((self.is_real[:, 1:] > self.is_real[:, :-1]).any())

    def padding_kind(self, pad_id: int | None) -> PaddingKind:
        ids = self.values.get(INPUT_IDS)
        has_other_ids = ids is None or bool((ids[~self.is_real.ravel()] != pad_id).any())
        is_left, is_right = not self.is_real[:, 0].all(), not self.is_real[:, -1].all()
        return PaddingKind(is_left, is_right, has_other_ids)


def _tokens_of(arguments: Mapping[str, Any]) -> Any:
    ids = arguments.get(INPUT_IDS)
    return arguments.get(EMBEDS) if ids is None else ids


def _is_plain(value: object) -> TypeGuard[Tensor]:
    """A subclass, such as a fake or a distributed tensor, may not have its values here."""
    return type(value) is Tensor and value.numel() > 0 and not value.is_meta


def tensors_of(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the arguments that say where a call's tokens are. It is empty if none do."""
    tokens = _tokens_of(arguments)
    if not _is_plain(tokens) or tokens.dim() != 2 + tokens.is_floating_point():
        return {}
    shapes = tokens.shape[:2], (1, tokens.shape[1])
    found: dict[str, Any] = {
        name: tensor
        for name in _PER_TOKEN
        if _is_plain(tensor := arguments.get(name))
        and tensor.shape in shapes
        and (name == ATTENTION_MASK or not tensor.is_floating_point())
    }
    if ATTENTION_MASK in found and found[ATTENTION_MASK].is_floating_point():
        found[ATTENTION_MASK] = found[ATTENTION_MASK] != 0
    if _is_plain(arguments.get(BOUNDS)):
        found[BOUNDS] = arguments[BOUNDS]
    is_mask_unread = arguments.get(ATTENTION_MASK) is not None and ATTENTION_MASK not in found
    return {} if is_mask_unread else found


def _lengths(is_real: NDArray[np.bool_], bounds: Integers | None) -> Integers:
    """Returns the real tokens in each document. A document ends at a bound or with its row."""
    before = offsets_of(is_real.ravel())
    ends = before[:: is_real.shape[1]]
    if bounds is not None:
        if bounds.min() < 0 or bounds.max() not in (is_real.size, before[-1]):
            raise DataError(
                f"{BOUNDS} ends at {bounds.max():,}, but the model is given {is_real.size:,} "
                "tokens, so skip_padding cannot keep the documents apart. Prompt tuning adds "
                "tokens in this way: pad the rows in place of packing them"
            )
        ends = np.concatenate([ends, before[bounds] if bounds.max() == is_real.size else bounds])
    return np.asarray(np.diff(np.unique(ends)), np.int64)


def upload(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Returns the arrays as int64 tensors on `device`, after one copy that does not block."""
    joined = torch.from_numpy(np.concatenate([array.ravel() for array in arrays], dtype=np.int64))
    joined = joined.pin_memory() if device.type == "cuda" else joined
    parts = joined.to(device, non_blocking=True).split([array.size for array in arrays])
    return [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)]

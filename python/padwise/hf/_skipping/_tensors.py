"""The tensors inside the arguments and outputs of a model."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padwise._models.observer import relative_errors
from padwise._util import Integers
from padwise._util.trees import map_tensors, tensors_in
from padwise.hf._skipping._rows import Rows


def copied(tree: Any) -> Any:
    """Returns new containers around the same tensors."""
    return map_tensors(lambda tensor: tensor, tree)


def with_entries(mapping: Any, entries: Mapping[Any, Any]) -> Any:
    """Returns a changed copy. The outputs of `transformers` have no `update`."""
    changed = copy.copy(mapping)
    for key, value in entries.items():
        changed[key] = value
    return changed


def map_per_token(function: Callable[[Tensor, Tensor], Tensor], tree: Any, mask: Tensor) -> Any:
    """Applies `function(tensor, is_real)` to each tensor that has a vector for each token."""
    if isinstance(tree, Mapping) and "encoder_last_hidden_state" in tree:
        # The decoder's outputs may have the shape of the mask by chance.
        encoded = {key: value for key, value in tree.items() if key.startswith("encoder_")}
        mapped = map_per_token(function, list(encoded.values()), mask)
        return with_entries(tree, dict(zip(encoded, mapped, strict=True)))

    def apply(tensor: Tensor) -> Tensor:
        if tensor.dim() > 2 and tensor.shape[:2] == mask.shape:
            is_real = mask.view(*mask.shape, *[1] * (tensor.dim() - 2))
        elif tensor.dim() == 2 and len(tensor) == mask.numel():
            # A router's logits have one axis for all places.
            is_real = mask.view(-1, 1)
        else:
            return tensor
        return function(tensor, is_real.to(tensor.device))

    return map_tensors(apply, tree)


def without_padding(tree: Any, mask: Tensor) -> Any:
    return map_per_token(lambda tensor, is_real: tensor.masked_fill(~is_real, 0), tree, mask)


@dataclass(frozen=True)
class Spread:
    """Puts a value for each computed token at the places of the batch, with zeros for padding."""

    rows: Rows
    #: For each place, the token that has its value. It is any token at a padded place.
    tokens: Tensor
    padded: Tensor

    @staticmethod
    def indices(rows: Rows, tokens: Integers) -> list[Any]:
        """Returns the arrays to upload for a `Spread`, given the token of each real place."""
        by_place = np.zeros(rows.is_real.size, np.int64)
        by_place[rows.places] = tokens
        return [by_place, np.flatnonzero(~rows.is_real)]

    def __call__(self, values: Tensor) -> Tensor:
        batch = values.index_select(0, self.tokens.to(values.device))
        if self.rows.is_padded:
            batch.index_fill_(0, self.padded.to(values.device), 0)
        return batch.view(*self.rows.shape, *values.shape[1:])


def zeros(size: tuple[int, ...], like: Tensor) -> Tensor:
    if not like.is_cpu:
        return like.new_zeros(size)
    # NumPy takes zeroed pages from the system, so the padding of large logits is never touched.
    memory = np.zeros(torch.Size(size).numel() * like.element_size(), np.uint8)
    return torch.from_numpy(memory).view(like.dtype).view(size).detach()


def are_close(got: Any, expected: Any, tolerance: float, outliers: float = 0) -> bool:
    """Returns whether each vector is within `tolerance` of its norm, but for a share `outliers`."""
    got, expected = tensors_in(got), tensors_in(expected)
    if [tensor.shape for tensor in got] != [tensor.shape for tensor in expected]:
        return False
    for one, other in zip(got, expected, strict=True):
        errors = relative_errors(*torch.atleast_1d(one, other))
        if errors.isnan().any() or (errors > tolerance).sum() > outliers * errors.numel():
            return False
    return True

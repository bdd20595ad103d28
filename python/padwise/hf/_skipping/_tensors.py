"""The tensors inside the arguments and outputs of a model."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padwise._util.trees import map_tensors

#: Of results that differ only in the order of their sums, relative to their size.
_ROUNDING = {torch.bfloat16: 4e-2, torch.float16: 5e-3}
_FULL_PRECISION = 1e-4
#: TensorFloat-32 has the digits of float16.
_TF32 = _ROUNDING[torch.float16]


def copied(tree: Any) -> Any:
    """New containers around the same tensors."""
    return map_tensors(lambda tensor: tensor, tree)


def with_entries(mapping: Any, entries: Mapping[Any, Any]) -> Any:
    """A changed copy. The outputs of `transformers` have no `update`."""
    changed = copy.copy(mapping)
    for key, value in entries.items():
        changed[key] = value
    return changed


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, tree)
    return found


def map_per_token(function: Callable[[Tensor, Tensor], Tensor], tree: Any, mask: Tensor) -> Any:
    """Applies `function(tensor, is_real)` to each tensor that has a vector for each token."""
    if isinstance(tree, Mapping) and "encoder_last_hidden_state" in tree:
        # The decoder's outputs may have the shape of the mask by chance.
        encoded = {key: value for key, value in tree.items() if key.startswith("encoder_")}
        return with_entries(
            tree,
            dict(zip(encoded, map_per_token(function, [*encoded.values()], mask), strict=True)),
        )

    def apply(tensor: Tensor) -> Tensor:
        if tensor.dim() > 2 and tensor.shape[:2] == mask.shape:
            is_real = mask.view(*mask.shape, *[1] * (tensor.dim() - 2))
        elif tensor.dim() == 2 and len(tensor) == mask.numel():  # as a router's logits are
            is_real = mask.view(-1, 1)
        else:
            return tensor
        return function(tensor, is_real.to(tensor.device))

    return map_tensors(apply, tree)


def without_padding(tree: Any, mask: Tensor) -> Any:
    return map_per_token(lambda tensor, is_real: tensor.masked_fill(~is_real, 0), tree, mask)


def spread(tokens: Tensor, places: Tensor, shape: torch.Size) -> Tensor:
    """A batch of `shape` with `tokens` at the flat `places`, and zeros elsewhere."""
    size = torch.Size([shape.numel(), *tokens.shape[1:]])
    if tokens.is_cpu:
        # NumPy takes zeroed pages from the system, so the padding of large logits is never touched.
        memory = np.zeros(size.numel() * tokens.element_size(), np.uint8)
        zeros = torch.from_numpy(memory).view(tokens.dtype).view(size).detach()
    else:
        zeros = tokens.new_zeros(size)
    return zeros.index_copy_(0, places.to(tokens.device), tokens).view(*shape, *tokens.shape[1:])


def rounding(module: torch.nn.Module) -> float:
    """How far the outputs of `module` may move when a batch is laid out in another way."""
    weights = list(module.parameters())
    uses_tf32 = any(it.is_cuda for it in weights) and _allows_tf32()
    return max(
        [_TF32 if uses_tf32 else _FULL_PRECISION, *(_ROUNDING.get(it.dtype, 0) for it in weights)]
    )


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # torch 2.9 added `fp32_precision`, and raises on reading `allow_tf32` once that is set.
    if hasattr(matmul, "fp32_precision"):
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)


def are_close(got: Any, expected: Any, tolerance: float) -> bool:
    """Whether each tensor is within `tolerance` of its norm: row by row, if it is per token."""
    got, expected = tensors_in(got), tensors_in(expected)
    if [it.shape for it in got] != [it.shape for it in expected]:
        return False
    for one, other in zip(got, expected, strict=True):
        if torch.equal(one, other):
            continue
        one, other = (it.float().flatten(1 if it.dim() > 2 else 0) for it in (one, other))
        is_same = (one == other) | (one.isnan() & other.isnan())
        error = (one - other).masked_fill(is_same, 0).norm(dim=-1)
        size = other.nan_to_num(0, 0, 0).norm(dim=-1)
        if not (error <= tolerance * size).all():
            return False
    return True

"""Runs a head again on what its backbones gave before, to see what it makes of their padding."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from padwise.hf._skipping._layout import Rows
from padwise.hf._skipping._patch import current_scope, passed_through, scope
from padwise.hf._skipping._tensors import copied, map_per_token

#: Changes an output that belongs to these rows.
Edit = Callable[[Any, Rows], Any]


class Recording:
    """The outputs of the patched modules that a head called, in order."""

    def __init__(self) -> None:
        self._outputs: list[tuple[Any, list[Rows]]] = []

    @passed_through
    def record(self, call: Callable[[], Any]) -> Any:
        padded = current_scope().padded
        before = len(padded)
        output = call()
        self._outputs.append((copied(output), padded[before:]))
        return output

    def replay(self, head: Callable[[], Any], edit: Edit) -> Any:
        outputs = iter(self._outputs)

        def recorded(_: Callable[[], Any]) -> Any:
            output, batches = next(outputs)
            return functools.reduce(edit, batches, copied(output))

        with scope(intercept=recorded):
            return head()


def with_noise(output: Any, rows: Rows) -> Any:
    """Large, so that it also shows in a maximum."""

    def fill(tensor: Tensor, is_real: Tensor) -> Tensor:
        noise = 30 * torch.arange(1, tensor.shape[-1] + 1, device=tensor.device).sin()
        return torch.where(is_real, tensor, noise.to(tensor.dtype))

    return map_per_token(fill, output, rows.mask)

"""Notices a loss that reads padded places, by the gradient that reaches them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from padwise.hf._skipping._changes import add_own_hook
from padwise.hf._skipping._tensors import map_per_token


def on_padded_gradient(output: Any, mask: Tensor, notice: Callable[[Tensor], None]) -> bool:
    """Has the backward pass call `notice` with a flag that is set if it reaches the padding.

    Returns whether `output` has a value for each token at all.
    """
    watched, device = [], mask.device.type
    is_scaled = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.half

    def check(is_real: Tensor, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        largest = torch.linalg.vector_norm(gradient, torch.inf, dim=-1, keepdim=True)
        is_reached = (largest != 0) & ~is_real
        if is_scaled or gradient.dtype == torch.half:
            # A float16 step that overflowed has NaNs everywhere, and its scaler skips it.
            is_reached &= (largest.isfinite() | ~is_real).all()
        notice(is_reached.any())

    def add_hook(tensor: Tensor, is_real: Tensor) -> Tensor:
        watched.append(tensor)
        if tensor.requires_grad:
            add_own_hook(tensor, functools.partial(check, is_real))
        return tensor

    map_per_token(add_hook, output, mask)
    return bool(watched)


class Guard:
    """Raises if a loss reads the zeros that stand at padded places.

    The first backward pass waits for the answer, so that it raises before any weight is changed. In
    later ones the answer stays on the device, and the next call reads it together with its rows.
    """

    def __init__(self) -> None:
        self._has_passed = False
        self._flag: Tensor | None = None

    def watch(self, output: Any, mask: Tensor, fail: Callable[[bool], None]) -> None:
        """`fail` raises, and is told whether that is in time."""

        def at_once(flag: Tensor) -> None:
            if flag:
                fail(True)
            self._has_passed = True

        on_padded_gradient(output, mask, self._keep if self._has_passed else at_once)

    def _keep(self, flag: Tensor) -> None:
        self._flag = flag if self._flag is None else self._flag | flag.to(self._flag.device)

    def take_flag(self) -> Tensor | None:
        flag, self._flag = self._flag, None
        return flag

"""torch's variable-length attention, for the layers whose own attention it is shown to equal."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from padwise._models.observer import relative_errors

_TRIED_TOKENS = 24
_TOLERANCE = 4e-2
#: Attention with one of these is more than a softmax of scaled products.
_EXTRAS = ("dropout", "softcap", "position_bias", "s_aux")

#: Whether the kernel gave the model's own result, by the device, the type and the sizes.
_verdicts: dict[object, bool] = {}


def is_allowed(query: Tensor) -> bool:
    return query.is_cuda and _type_in_use(query) in (torch.float16, torch.bfloat16)


def kernel_for(
    call: Any, query: Tensor, key: Tensor, value: Tensor
) -> Callable[..., Tensor] | None:
    """Returns the kernel for a causal layer, or None if it is not allowed or differs there."""
    extras = (call.kwargs.get(name) for name in _EXTRAS)
    if call.args or any(isinstance(extra, Tensor) or extra for extra in extras):
        return None
    if not is_allowed(query):
        return None
    kernel = functools.partial(_attend, scale=call.kwargs.get("scaling"))
    kind = query.device, _type_in_use(query), query.shape[1:], value.shape[1:], type(call.module)
    if kind not in _verdicts:
        _verdicts[kind] = _agrees(kernel, call, query, key, value)
    return kernel if _verdicts[kind] else None


def _type_in_use(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def _attend(*tensors: Tensor, bounds: Tensor, longest: int, scale: float | None) -> Tensor:
    from torch.nn.attention import varlen

    query, key, value = (tensor.to(_type_in_use(tensor)) for tensor in tensors)
    options: Any = {"scale": scale, "window_size": (-1, 0), "enable_gqa": key.shape != query.shape}
    return varlen.varlen_attn(query, key, value, bounds, bounds, longest, longest, **options)  # type: ignore[return-value]


@torch.no_grad()
def _agrees(kernel: Callable[..., Tensor], call: Any, *likes: Tensor) -> bool:
    """Returns whether `kernel` gives what `call` does, on made-up values for two documents."""
    half, generator = _TRIED_TOKENS // 2, torch.Generator().manual_seed(0)
    tensors = [
        torch.randn(_TRIED_TOKENS, *like.shape[1:], generator=generator).to(like) for like in likes
    ]
    bounds = torch.tensor([0, half, _TRIED_TOKENS], dtype=torch.int32, device=likes[0].device)
    expected = call(*(tensor.unflatten(0, (2, half)) for tensor in tensors), None)
    try:
        got = kernel(*tensors, bounds=bounds, longest=half)
    except (ImportError, NotImplementedError, RuntimeError, TypeError, ValueError):
        return False  # This torch or this device lacks the kernel, or lacks it for these sizes.
    return bool((relative_errors(got, expected) <= _TOLERANCE).all())

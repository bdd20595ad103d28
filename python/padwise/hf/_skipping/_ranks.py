"""What several ranks allow: a sharded model communicates in each call of each layer."""

from collections.abc import Sequence

import torch
from torch import distributed, nn

from padwise._util.optional import initialized_distributed


def _is_distributed() -> bool:
    return initialized_distributed() is not None


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP or ZeRO-3 holds the weights, so that all ranks must make the same calls."""
    return _is_distributed() and (
        any(getattr(it, "_is_fsdp_managed_module", False) for it in module.modules())
        or any(hasattr(it, "ds_id") for it in module.parameters())
    )


def gathers_its_weights(module: nn.Module) -> bool:
    """Whether calling this part of a sharded model may communicate."""
    return any(
        it._forward_pre_hooks or "_fsdp_wrapped_module" in it._modules for it in module.modules()
    )


def reduces_in_each_call(module: nn.Module) -> bool:
    """Under reentrant checkpointing, DDP fails if a layer runs twice before one backward pass."""
    if not (_is_distributed() and module.training):
        return False
    functions = (getattr(it, "_gradient_checkpointing_func", None) for it in module.modules())
    return any(getattr(it, "keywords", {}).get("use_reentrant", False) for it in functions)


def largest(values: Sequence[int]) -> list[int]:
    """The largest of each value on any rank."""
    shared = torch.tensor(values, dtype=torch.int64, device=_device_of(distributed.get_backend()))
    distributed.all_reduce(shared, distributed.ReduceOp.MAX)
    return shared.tolist()


def on_any_rank(value: bool) -> bool:
    return bool(largest([value])[0])


def _device_of(backend: str) -> torch.device | None:
    if "gloo" in backend:
        return torch.device("cpu")
    # `torch.accelerator` needs torch 2.6.
    return torch.device("cuda") if "nccl" in backend else torch.accelerator.current_accelerator()

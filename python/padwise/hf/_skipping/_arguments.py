"""What the arguments of a call allow."""

from typing import Any

import torch
from torch import Tensor, nn

from padwise._schema.names import (
    ATTENTION_MASK,
    CU_SEQ_LENS,
    INPUT_IDS,
    LABELS,
    POSITION_IDS,
    SEQ_IDX,
    TOKEN_TYPE_IDS,
)
from padwise.hf._skipping._layout import CannotLayOut, Rows
from padwise.hf._skipping._patch import Arguments, uncompiled

#: What outputs call the cache, now and in earlier releases of `transformers`.
CACHE_FIELDS = ("cache", "past_key_values")
EMBEDS = "inputs_embeds"

_CACHES = (*CACHE_FIELDS, "cache_params")
_PER_TOKEN = (INPUT_IDS, ATTENTION_MASK, EMBEDS, TOKEN_TYPE_IDS, POSITION_IDS)


def is_learning(module: nn.Module) -> bool:
    return module.training and torch.is_grad_enabled()


def _has_cache(arguments: Arguments) -> bool:
    return any(arguments.get(name) is not None for name in _CACHES)


@uncompiled
def check_no_prefix(module: nn.Module, arguments: Arguments) -> None:
    if _has_cache(arguments) and is_learning(module):
        raise CannotLayOut("it is trained with a cache, as in prefix tuning")


@uncompiled
def is_decoding(arguments: Arguments) -> bool:
    """Whether the call looks like a step of generation, or like that of a decoder."""
    kept = arguments.get("logits_to_keep")
    keeps_some = isinstance(kept, Tensor) or bool(kept)
    return keeps_some or _has_cache(arguments) or arguments.get("encoder_hidden_states") is not None


def padding_mask(arguments: Arguments) -> Tensor | None:
    """The mask of a plain padded batch, if the call has one."""
    mask = arguments.get(ATTENTION_MASK)
    # A subclass, such as a fake or a distributed tensor, may not have its values here.
    is_plain = type(mask) is Tensor and mask.dim() == 2 and mask.numel() > 0 and not mask.is_meta
    return mask if is_plain and not is_decoding(arguments) else None


def check_movable(module: Any, arguments: Arguments, declared: Any, rows: Rows) -> None:
    """Raises unless all that belongs to rows or tokens can be moved with them."""
    attentions = arguments.get("output_attentions")
    if module.config.output_attentions if attentions is None else attentions:
        raise CannotLayOut("its attentions are asked for")
    for name, value in arguments.items():
        if not isinstance(value, Tensor) or value.dim() == 0:
            continue
        shape = value.shape[:2] if name == EMBEDS else value.shape
        is_per_token = shape in (rows.mask.shape, (1, rows.width))
        if name in declared or name in (*CU_SEQ_LENS, SEQ_IDX):
            can_move = is_per_token and name in _PER_TOKEN
        else:  # a column of the data that the model passes over
            can_move = is_per_token or value.dim() == 1 or name == LABELS
        if not can_move:
            raise CannotLayOut(f"it is given {name!r}, which cannot be moved with the tokens")
    # PEFT hands `adapter_names` and the like to its layers in hooks that last for one call.
    hooks = (hook for part in module.modules() for hook in part._forward_pre_hooks.values())
    if any(
        getattr(getattr(it, "func", None), "__module__", "").startswith("peft.") for it in hooks
    ):
        raise CannotLayOut("its adapters differ from row to row")

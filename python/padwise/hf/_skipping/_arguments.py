"""What the arguments of a call allow."""

from collections.abc import Collection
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
from padwise.hf._skipping._layout import Arguments, CannotLayOut
from padwise.hf._skipping._rows import BOUNDS, EMBEDS, Rows

#: What outputs call the cache, now and in earlier releases of `transformers`.
CACHE_FIELDS = ("cache", "past_key_values")
MOVABLE = (INPUT_IDS, ATTENTION_MASK, EMBEDS, TOKEN_TYPE_IDS, POSITION_IDS)

_CACHES = (*CACHE_FIELDS, "cache_params")


def is_learning(module: nn.Module) -> bool:
    return module.training and torch.is_grad_enabled()


def has_cache(arguments: Arguments) -> bool:
    return any(arguments.get(name) is not None for name in _CACHES)


def check_no_prefix(module: nn.Module, arguments: Arguments) -> None:
    if has_cache(arguments) and is_learning(module):
        raise CannotLayOut("it is trained with a cache, as in prefix tuning")


def is_decoding(arguments: Arguments) -> bool:
    """Returns whether the call looks like a step of generation, or like that of a decoder."""
    kept = arguments.get("logits_to_keep")
    keeps_some = isinstance(kept, Tensor) or bool(kept)
    return keeps_some or has_cache(arguments) or arguments.get("encoder_hidden_states") is not None


def check_movable(module: Any, arguments: Arguments, declared: Collection[str], rows: Rows) -> None:
    """Raises unless all that belongs to rows or tokens can be moved with them."""
    attentions = arguments.get("output_attentions")
    if module.config.output_attentions if attentions is None else attentions:
        raise CannotLayOut("its attentions are asked for")
    for name, value in arguments.items():
        if not isinstance(value, Tensor) or value.dim() == 0:
            continue
        shape = value.shape[:2] if name == EMBEDS else value.shape
        is_per_token = shape in (rows.shape, (1, rows.width))
        if name in (*CU_SEQ_LENS, SEQ_IDX):
            can_move = rows.is_packed or BOUNDS in rows.tensors
        elif name in declared:
            can_move = is_per_token and name in MOVABLE and name in (*rows.tensors, EMBEDS)
        else:  # The model passes over such a column of the data.
            can_move = is_per_token or value.dim() == 1 or name.endswith(LABELS)
        if not can_move:
            raise CannotLayOut(f"it is given {name!r}, which cannot be moved with the tokens")

"""Finds out whether a model lets the documents of a packed batch see each other."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from padwise._models.observer import Observer, made_up_ids, relative_errors
from padwise._models.twin import twin_of
from padwise._schema.names import (
    ATTENTION_MASK,
    CU_SEQ_LENS,
    INPUT_IDS,
    LABELS,
    MAX_LENGTHS,
    POSITION_IDS,
    SEQ_IDX,
    USE_CACHE,
)
from padwise._util.trees import tensors_in

#: The arguments that decide whether a model keeps documents apart.
_DECIDING = (ATTENTION_MASK, POSITION_IDS, *CU_SEQ_LENS, *MAX_LENGTHS, SEQ_IDX, LABELS)

_FIRST, _SECOND = 5, 4


def deciding(arguments: Mapping[str, Any]) -> tuple[str, ...]:
    """Returns which of those arguments a call has, and `use_cache` if it turns the cache off."""
    given = tuple([name for name in _DECIDING if arguments.get(name) is not None])
    return (*given, USE_CACHE) if arguments.get(USE_CACHE) is False else given


def leaks(
    model: Any, given: Collection[str], call: Callable[..., Any] = torch.nn.Module.__call__
) -> bool:
    """Returns whether a document of a made-up pack moves when the one before it changes.

    The pack has the arguments `given`. It is passed as `call(twin, **arguments)`.
    """
    twin, states = twin_of(model), []
    # A classifier returns no value for each token, but the model within it does.
    for part in twin.modules():
        if isinstance(part, PreTrainedModel):
            part.register_forward_hook(lambda _, __, output: states.extend(_second(output)))
    ids = made_up_ids(model.config, (2, _FIRST + _SECOND)).to(next(twin.parameters()).device)
    ids[1, _FIRST:] = ids[0, _FIRST:]
    observer = Observer(twin)
    with observer.watching():
        for row in ids.split(1):
            states += _second(call(twin, **_pack(row, given, model.config)))
    before, after = states[: len(states) // 2], states[len(states) // 2 :]
    errors = map(relative_errors, after, before)
    return not all((error <= observer.isolation).all() for error in errors)


def _second(output: Any) -> list[Tensor]:
    """Returns the second document's part of each output that has a vector for each token."""
    tensors = (tensor for tensor in tensors_in(output) if tensor.dim() == 3)
    return [tensor[0, -_SECOND:] for tensor in tensors if tensor.shape[1] >= _FIRST + _SECOND]


def _pack(ids: Tensor, given: Collection[str], config: Any) -> dict[str, Any]:
    def tensor(values: list[Any], dtype: torch.dtype) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=ids.device)

    arguments = {
        ATTENTION_MASK: torch.ones_like(ids),
        POSITION_IDS: tensor([[*range(_FIRST), *range(_SECOND)]], torch.int64),
        **dict.fromkeys(CU_SEQ_LENS, tensor([0, _FIRST, _FIRST + _SECOND], torch.int32)),
        **dict.fromkeys(MAX_LENGTHS, _FIRST),
        SEQ_IDX: tensor([[0] * _FIRST + [1] * _SECOND], torch.int32),
        USE_CACHE: False,
    }
    if config.is_encoder_decoder:
        # Its decoder has no input without labels.
        arguments[LABELS] = ids
    return {INPUT_IDS: ids} | {name: arguments[name] for name in given if name in arguments}

"""Finds the backbones and heads of a model, and patches them."""

import inspect
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from padwise._models import door
from padwise._models.twin import WRAPPED
from padwise._schema.names import ATTENTION_MASK, INPUT_IDS
from padwise.hf._skipping._backbone import Backbone
from padwise.hf._skipping._head import Head
from padwise.hf._skipping._patch import Patch, patch_of, patches_in

DATA_PARALLEL = (
    "skip_padding does not work under DataParallel, whose copies would all call the first; "
    "start one process for each GPU, with torchrun or accelerate"
)


def install(model: object, share_prefixes: bool | None) -> list[Patch]:
    """Patches `model` unless it is patched, and returns all of its patches."""
    holder, backbones = _unwrapped(model), checked_backbones(model)
    for backbone in backbones:
        if not isinstance(patch := patch_of(backbone), Backbone) or patch.is_lost(backbone):
            if patch is not None:
                patch.detach(backbone)
            (patch := Backbone()).attach(backbone)
        patch.share_prefixes = share_prefixes
    heads = [part for part in _outermost(holder) if part not in backbones and _backbones(part)]
    # PEFT's wrappers return what the model within them does, so they need no check of their own.
    is_covered = holder in (*backbones, *heads) or type(holder).__module__.startswith("peft.")
    holders = [] if is_covered else [holder]
    for head in (*heads, *holders):
        patch = patch_of(head)
        if patch is not None and not patch.is_outermost(head):
            # What was wrapped around it may call the backbone itself, as TRL's fused head does.
            patch.detach(head)
        if patch_of(head) is None:
            Head().attach(head)
    door.guard_models()
    door.forget_verdicts()
    return patches_in(holder)


def checked_backbones(model: object) -> list[nn.Module]:
    """Returns the backbones of `model`, or raises if it cannot be patched."""
    if not (backbones := backbones_in(model)):
        raise TypeError(
            f"skip_padding needs a transformers model that takes {INPUT_IDS} and {ATTENTION_MASK}, "
            f"or a module that holds one, but {type(_unwrapped(model)).__name__} has none"
        )
    return backbones


def backbones_in(model: object) -> list[nn.Module]:
    return _backbones(_unwrapped(model))


def has_lost_a_patch(model: nn.Module) -> bool:
    return any((patch := patch_of(part)) and patch.is_lost(part) for part in model.modules())


def uninstall(model: object) -> None:
    for module in _unwrapped(model).modules():
        if (patch := patch_of(module)) is not None:
            patch.detach(module)
    door.forget_verdicts()


def _unwrapped(model: object) -> nn.Module:
    if isinstance(model, nn.DataParallel):
        raise TypeError(DATA_PARALLEL)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    if not isinstance(model, nn.Module):
        raise TypeError(f"skip_padding needs a torch.nn.Module, not {type(model).__name__}")
    for name in WRAPPED:
        if name in model._modules:
            return _unwrapped(model._modules[name])
    return model


def _backbones(module: Any) -> list[nn.Module]:
    """Returns the innermost models that take tokens, but of an encoder-decoder only the encoder."""
    is_model = isinstance(module, PreTrainedModel)
    has_decoder = is_model and getattr(module.config, "is_encoder_decoder", False)
    # In transformers 4, an encoder has its whole model's config, but not that method.
    if has_decoder and hasattr(module, "get_encoder") and module.get_encoder() is not module:
        inner = _backbones(module.get_encoder())
        if inner or not _takes_tokens(module):
            return inner
    inner = [backbone for child in module.children() for backbone in _backbones(child)]
    if not inner and is_model and _takes_tokens(module):
        return [module]
    return list(dict.fromkeys(inner))


def _takes_tokens(module: nn.Module) -> bool:
    return {INPUT_IDS, ATTENTION_MASK} <= inspect.signature(type(module).forward).parameters.keys()


def _outermost(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, PreTrainedModel):
        return [module]
    return list(dict.fromkeys(model for child in module.children() for model in _outermost(child)))

"""Routes a model's attention through padwise while a flat call needs that.

`transformers` looks up the functions for attention and for its mask by a name in the config. The
two that are registered here do what the model's own do, unless the call is a flat one. So a config
can be routed while other threads use the model.

A checkpointed layer runs again in the backward pass, and finds its rows in its mask. Each mask
therefore holds the `Routing`, and the config gets its own name back when the last of them is gone.
"""

import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from padwise.hf._skipping._attention import MaskMaker, RowMask
from padwise.hf._skipping._patch import uncompiled

_PREFIX = "padwise|"
_EAGER = "eager"

# A routing may end in the garbage collector, on a thread that holds the lock already.
_lock = threading.RLock()
#: The number of routings through each config, by its `id`.
_routings: Counter[int] = Counter()
_current: ContextVar["Routing | None"] = ContextVar("routing", default=None)


def attention_of(config: Any) -> str:
    """Returns the name of the model's own attention, whether or not it is routed now."""
    return str(config._attn_implementation or _EAGER).removeprefix(_PREFIX)


class Routing:
    """The routing for one flat call. Until it is left, this thread's masks come from `masks`."""

    def __init__(self, configs: list[Any], masks: MaskMaker) -> None:
        self.masks = masks
        with _lock:
            for config in configs:
                _routings[id(config)] += 1
                _rename(config, _registered(attention_of(config)))
        weakref.finalize(self, _end, configs)
        self._token = _current.set(self)

    @uncompiled
    def leave(self) -> None:
        _current.reset(self._token)


def _end(configs: list[Any]) -> None:
    with _lock:
        for config in configs:
            _routings[id(config)] -= 1
            if not _routings[id(config)]:
                del _routings[id(config)]
                _rename(config, attention_of(config))


def _rename(config: Any, name: str) -> None:
    if config._attn_implementation != name:
        config._attn_implementation = {"": name}  # In this form, its sub-configs keep theirs.


def _registered(own: str) -> str:
    """Registers the functions that stand in for the attention `own`, and returns their name."""

    def attention(
        module: nn.Module, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any
    ) -> Any:
        mask, *args = args or [kwargs.pop("attention_mask", None)]  # type: ignore[assignment]
        function = _own_attention(own, module)
        if isinstance(mask, RowMask):
            return mask.attend(function, module, query, key, value, *args, **kwargs), None
        return function(module, query, key, value, mask, *args, **kwargs)

    def mask(**rule: Any) -> Any:
        return _mask(own, torch.compiler.is_compiling(), rule)

    if _PREFIX + own not in ALL_ATTENTION_FUNCTIONS:
        AttentionMaskInterface.register(_PREFIX + own, mask)
        AttentionInterface.register(_PREFIX + own, attention)
    return _PREFIX + own


@uncompiled
def _mask(own: str, is_compiled: bool, rule: dict[str, Any]) -> Any:
    if (routing := _current.get()) is None:
        own_mask = ALL_MASK_ATTENTION_FUNCTIONS.get(own)
        return own_mask and own_mask(**rule)
    mask = routing.masks(own, is_compiled, rule)
    mask.routing = routing
    return mask


def _own_attention(name: str, module: nn.Module) -> Callable[..., Any]:
    if name == _EAGER:
        # Each model has an eager attention of its own, beside the code that calls it.
        home = sys.modules[type(module).forward.__module__]
        return home.eager_attention_forward  # type: ignore[no-any-return]
    function: Callable[..., Any] = ALL_ATTENTION_FUNCTIONS[name]
    if name == "sdpa":
        return function
    # FlashAttention loads its kernel by the name in the module's config.
    return lambda module, *args, **kwargs: function(_unrouted(module, name), *args, **kwargs)


class _With:
    """Stands for an object, with some of its attributes replaced."""

    def __init__(self, original: object, **replaced: object) -> None:
        vars(self).update(replaced, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def _unrouted(module: nn.Module, name: str) -> _With:
    return _With(module, config=_With(module.config, _attn_implementation=name))


# A model that was pickled while it was routed still has such a name when it is opened.
for _name in (_EAGER, *ALL_ATTENTION_FUNCTIONS):
    _registered(_name.removeprefix(_PREFIX))

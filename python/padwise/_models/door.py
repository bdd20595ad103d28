"""Refuses a packed batch at the door of a model that would let its documents see each other.

A collator never sees the model. So once it has made packs, the `__call__` of `transformers` models
and of PEFT's wrappers looks at the arguments. No other module is touched, and a model is checked
only at its first packed call.
"""

import contextvars
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from padwise._errors import DataError
from padwise._schema.names import ATTENTION_MASK, CU_SEQ_LENS, INPUT_IDS, POSITION_IDS, USE_CACHE
from padwise._util.messages import warn

#: The attribute of a module that `skip_padding` has patched. The patch keeps documents apart.
PATCH = "_padwise_patch"

_unguarded = {"transformers.modeling_utils": "PreTrainedModel", "peft.peft_model": "PeftModel"}
#: For each model, whether it leaks by the arguments that it is given and by its attention.
_verdicts: WeakKeyDictionary[Any, dict[object, bool]] = WeakKeyDictionary()


def guard_models() -> None:
    """Guards the classes that are imported now, and the others once a module is built."""
    if _unguarded and "torch" in sys.modules:
        _guard_imported()
        _wait_for_imports()


@functools.cache
def _wait_for_imports() -> None:
    sys.modules["torch"].nn.modules.module.register_module_module_registration_hook(_guard_imported)


def _guard_imported(*_: object) -> None:
    for module, name in list(_unguarded.items()):
        kind = getattr(sys.modules.get(module), name, None)
        if kind is not None and _unguarded.pop(module, ""):
            kind.__call__ = _guarded_call(kind)


def _guarded_call(kind: type) -> Callable[..., Any]:
    import torch

    from padwise._models import leaks

    # `torch.compile` runs such a function while it traces, so that the graph stays whole.
    is_leaky = torch.compiler.assume_constant_result(_is_leaky)

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_suspect = may_be_packed(kwargs) and _may_have_rows_of_several(kwargs)
        if is_suspect and is_leaky(self, leaks.deciding(kwargs)) and _restarts(kwargs):
            raise DataError(
                f"{type(self).__name__} would let the documents of this packed batch see each "
                "other; call padwise.hf.skip_padding(model), which keeps them apart, or pad the "
                "rows in place of packing them"
            )
        return super(kind, self).__call__(*args, **kwargs)  # type: ignore[arg-type]

    return __call__


def may_be_packed(arguments: Mapping[str, Any]) -> bool:
    """Returns whether a call has bounds of documents, or positions that may stand for them."""
    if arguments.get(CU_SEQ_LENS[0]) is not None:
        return True
    has_positions = getattr(arguments.get(POSITION_IDS), "ndim", 0) == 2
    is_bare = arguments.get(ATTENTION_MASK) is None and arguments.get(USE_CACHE) is False
    return has_positions and is_bare


def _may_have_rows_of_several(arguments: Mapping[str, Any]) -> bool:
    """Returns whether the shapes allow that a row holds more than one document."""
    bounds, ids = arguments.get(CU_SEQ_LENS[0]), arguments.get(INPUT_IDS)
    return bounds is None or len(bounds) - 1 > (1 if ids is None else len(ids))


def _restarts(arguments: Mapping[str, Any]) -> bool:
    """Returns whether a call without bounds has documents by its positions. It waits for them."""
    is_bounded = arguments.get(CU_SEQ_LENS[0]) is not None
    return is_bounded or bool((arguments[POSITION_IDS].diff() <= 0).any())


def _is_leaky(model: Any, given: tuple[str, ...]) -> bool:
    from padwise._models import leaks, twin

    if twin.is_twin(model) or PATCH in vars(model) or model.main_input_name != INPUT_IDS:
        return False
    key, known = (given, model.config._attn_implementation), _verdicts.setdefault(model, {})
    if key not in known:
        try:
            # A patch around this model may have said something of the real batch in the context.
            known[key] = contextvars.Context().run(leaks.leaks, model, given)
        except DataError:
            raise
        except Exception as error:
            known[key] = False
            warn(f"padwise cannot check that {type(model).__name__} keeps packs apart: {error!r}")
    return known[key]


def forget_verdicts() -> None:
    """Has every model checked again, since a part of one has been patched or unpatched."""
    _verdicts.clear()

"""Finds the converted form of a stock collator."""

import inspect
import sys
from types import SimpleNamespace
from typing import Any

from padwise._collate.collator import Collator
from padwise._util.optional import require_version
from padwise.hf._collators import padded, trl, unpadded
from padwise.hf._collators.base import Converted

_TRANSFORMERS = "transformers.data.data_collator"

_CLASSES: dict[tuple[str, str], type[Converted]] = {
    (_TRANSFORMERS, "DefaultDataCollator"): unpadded.Default,
    (_TRANSFORMERS, "DataCollatorWithFlattening"): unpadded.WithFlattening,
    (_TRANSFORMERS, "DataCollatorWithPadding"): padded.WithPadding,
    (_TRANSFORMERS, "DataCollatorForSeq2Seq"): padded.ForSeq2Seq,
    (_TRANSFORMERS, "DataCollatorForTokenClassification"): padded.ForTokenClassification,
    (_TRANSFORMERS, "DataCollatorForLanguageModeling"): padded.ForLanguageModeling,
    (_TRANSFORMERS, "DataCollatorForMultipleChoice"): padded.ForMultipleChoice,
    ("trl.trainer.sft_trainer", "DataCollatorForLanguageModeling"): trl.ForSupervision,
    ("trl.trainer.dpo_trainer", "DataCollatorForPreference"): trl.ForPreference,
}
#: The default collator also comes as functions. This maps each one to its `return_tensors`.
_FUNCTIONS = {
    "default_data_collator": "pt",
    "torch_default_data_collator": "pt",
    "numpy_default_data_collator": "np",
}
#: Any stock collator may have these options. `tf_experimental_compile` applies only to TensorFlow's
#: tensors, which are refused.
_ALWAYS_KNOWN = ("return_tensors", "tf_experimental_compile")
#: A stock collator may lack these options. It then behaves as if they had their default values.
_LATER_OPTIONS = ("position_ids_start", "return_position_ids")


def convert(collator: Any) -> Collator:
    """Returns a `collate_fn` with the same batches as a stock `transformers` or TRL collator.

    Args:
        collator: The stock collator. Its settings and its tokenizer's are read now, so later
            changes to them have no effect.

    Raises:
        TypeError: If `collator` is of any other class, a subclass included, or of a release
            that builds other batches than padwise would.

    Example:
        >>> from transformers import DataCollatorWithFlattening
        >>> collate = padwise.hf.convert(DataCollatorWithFlattening())
        >>> collate(padwise.Dataset({"input_ids": [[5, 6], [7]]}))["position_ids"].tolist()
        [[0, 1, 0]]
    """
    if _TRANSFORMERS in sys.modules:
        require_version("transformers", "padwise.hf.convert")
    for name, return_tensors in _FUNCTIONS.items():
        if collator is _loaded(_TRANSFORMERS, name):
            return unpadded.Default(SimpleNamespace(return_tensors=return_tensors))
    for (module, name), converted in _CLASSES.items():
        if type(collator) is _loaded(module, name):
            _check_is_plain(collator, converted)
            return converted(collator)
    kind = type(collator)
    described = getattr(collator, "__qualname__", kind.__qualname__)
    for base in kind.__mro__[1:]:
        if (base.__module__, base.__name__) in _CLASSES:
            raise TypeError(
                f"cannot convert {described}: as a subclass of {base.__name__}, it may build "
                "other batches; use the stock class, or padwise.Collator"
            )
    known = ", ".join(dict.fromkeys(name for _, name in _CLASSES))
    raise TypeError(f"cannot convert {described}; the stock collators that can be are: {known}")


def _loaded(module: str, name: str) -> object:
    """Returns the attribute `name` of `module` if that is loaded, and else `NotImplemented`.

    Nothing is imported: a collator's own module is loaded already, and TRL may not be installed.
    """
    return getattr(sys.modules.get(module), name, NotImplemented)


def _check_is_plain(collator: Any, converted: type[Converted]) -> None:
    """Raises `TypeError` if `collator` has unknown or missing options, or a replaced method.

    Any of these could make its batches differ from the converted collator's without anyone
    noticing.
    """
    kind, known = type(collator), (*converted.settings, *_ALWAYS_KNOWN)
    for name, option in inspect.signature(kind).parameters.items():
        if name not in known and option.kind not in (option.VAR_POSITIONAL, option.VAR_KEYWORD):
            raise TypeError(
                f"cannot convert this release's {kind.__name__}: "
                f"padwise does not know its option {name!r}"
            )
    for name in converted.settings:
        if not hasattr(collator, name) and name not in _LATER_OPTIONS:
            raise TypeError(
                f"cannot convert this release's {kind.__name__}, which lacks the option {name!r}; "
                f"upgrade {kind.__module__.partition('.')[0]}"
            )
    for name in vars(collator):
        if name not in known and callable(getattr(kind, name, None)):
            raise TypeError(f"cannot convert a {kind.__name__} whose {name}() has been replaced")

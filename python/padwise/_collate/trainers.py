"""What `transformers` would do to a batch, unless it were stopped.

A `Trainer` does not tell a collator that it is at work, so it is found on the call stack. A
`DataLoader` worker that was forked still has the calls of its parent there.
"""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from padwise._collate.dispatcher import guard_dispatcher
from padwise._collate.options import CollateOptions
from padwise._collate.recipe import Recipe
from padwise._data.view import View
from padwise._errors import DataError
from padwise._models.door import guard_models
from padwise._schema.names import DECODER_INPUT_IDS, LABELS, SEQ_LENGTHS, TARGET_MASKS
from padwise._util.optional import calls_from, installed_version, is_older_than

_TRAINER = "transformers.trainer"
#: By method of `Trainer`, the argument in which it takes a dataset.
_DATASET_ARGUMENTS = {"evaluate": "eval_dataset", "predict": "test_dataset"}


def needed_columns(options: CollateOptions, names: Iterable[str]) -> list[str]:
    """Returns those of `names` that no model takes, but that decide whether a batch is right."""
    masks = TARGET_MASKS if options.objective == "causal" else ()
    chosen = options.columns
    return [
        name
        for name in names
        if name == SEQ_LENGTHS or (name in masks and (chosen is None or name in chosen))
    ]


def check_trainer(collator: object, recipe: Recipe, view: View) -> None:
    """Raises if a `Trainer` calls `collator` directly, and its batches would be wrong there."""
    if _is_packed(recipe):
        # A `collate_fn` that wraps the collator may return a plain dict, which cannot guard itself.
        guard_dispatcher()
        guard_models()
    if _TRAINER not in sys.modules or not (calls := list(calls_from(_TRAINER))):
        return
    trainer: Any = calls[0].f_locals.get("self")
    is_sped_up = "_get_dataloader" in getattr(trainer, "__dict__", ())
    if is_sped_up or getattr(trainer, "data_collator", None) is not collator:
        return
    stored = getattr(_dataset_in_use(trainer, calls), "column_names", None) or ()
    for name in needed_columns(recipe.options, stored):
        if name not in view.fields:
            raise DataError(
                f"the trainer removes the column {name!r} before the Collator can use it; give the "
                "trainer padwise.Dataset(dataset), or set remove_unused_columns=False"
            )
    # For a loss of its own, a trainer keeps the labels from the model. An encoder-decoder then has
    # nothing to feed its decoder, and BART feeds it the source.
    keys = {column.key for column in recipe.columns}
    hides_labels = trainer.label_smoother or getattr(trainer, "compute_loss_func", None)
    is_unfed = (LABELS,) in keys and (DECODER_INPUT_IDS,) not in keys
    if hides_labels and is_unfed and decoder_inputs_of(trainer.model):
        raise DataError(
            f"the trainer computes the loss itself, so the batch needs {DECODER_INPUT_IDS!r}; call "
            "padwise.hf.speed_up(trainer), which supplies them"
        )


def _is_packed(recipe: Recipe) -> bool:
    return any("documents" in group for group in recipe.groups)


def decoder_inputs_of(model: Any) -> Any:
    """Returns the method that makes an encoder-decoder's inputs from labels, or else None."""
    return getattr(model, "prepare_decoder_input_ids_from_labels", None)


def _dataset_in_use(trainer: Any, calls: Iterable[FrameType]) -> object:
    for call in calls:
        if argument := _DATASET_ARGUMENTS.get(call.f_code.co_name):
            given = call.f_locals.get(argument)
            if isinstance(given, str):
                return trainer.eval_dataset[given]
            return trainer.eval_dataset if given is None else given
    return trainer.train_dataset


def check_versions(recipe: Recipe) -> None:
    """Raises if the libraries in use would let packed documents attend to each other.

    Older versions of transformers ignore `position_ids` when they build an attention mask.
    """
    if not (_is_packed(recipe) and sys.modules.get("transformers") and sys.modules.get("torch")):
        return
    if is_older_than("transformers", "5.0" if is_older_than("torch", "2.6") else "4.54"):
        transformers, torch = map(installed_version, ("transformers", "torch"))
        raise DataError(
            f"with transformers {transformers} and torch {torch}, packed documents attend to each "
            "other; upgrade to transformers 4.57 and torch 2.6, or later"
        )

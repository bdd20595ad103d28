"""Implements `speed_up`. It uses private parts of `Trainer`.

A `transformers.Trainer` makes every `DataLoader` in `_get_dataloader`, so only that method is
replaced. The trainer keeps its own datasets and collator, for TRL, callbacks and model cards to
use.
"""

import copy
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from padwise._collate.collator import Collator
from padwise._collate.masking import Seeds
from padwise._collate.trainers import decoder_inputs_of, needed_columns
from padwise._data import huggingface
from padwise._data.dataset import Dataset, view_of
from padwise._schema.names import (
    DECODER_INPUT_IDS,
    INPUT_IDS,
    LABEL_ALIASES,
    LABELS,
)
from padwise._schema.types import Leaf
from padwise._util.arguments import flag, optional_flag
from padwise._util.messages import warn
from padwise._util.optional import require_version
from padwise._util.pickling import Picklable, Pickled
from padwise.hf._collators import convert
from padwise.hf._collators.unpadded import Default, takes_numpy_ints_for_floats

Trainer = TypeVar("Trainer")

#: A trainer that overrides one of these loads its data in a way that is not known here.
_LOADING_METHODS = (
    "get_train_dataloader",
    "get_eval_dataloader",
    "get_test_dataloader",
    "_get_dataloader",
    "_get_train_sampler",
    "_get_eval_sampler",
    "_get_collator_with_removed_columns",
)
_SAMPLING_BY_LENGTH = ("group_by_length", "batch_rebalance")


def speed_up(
    trainer: Trainer, *, skip_padding: bool = False, share_prefixes: bool | None = None
) -> Trainer:
    """Makes a `Trainer` fetch and collate on the Arrow path, with the same batches, and returns it.

    Datasets that are passed to `evaluate` or `predict` later take the Arrow path too.

    Args:
        trainer: A `Trainer`, or any subclass of it.
        skip_padding: Whether all models that the trainer holds also compute each token only once.
            If the loading cannot be taken over, it is then left as it is.
        share_prefixes: As in `padwise.hf.skip_padding`.

    Raises:
        TypeError: If a model cannot skip padding. Without `skip_padding`, if the trainer's way of
            loading, its collator or the type of a dataset is not known.
        ValueError: Without `skip_padding`, if a dataset cannot be read as the trainer would read
            it, as when it has a transform. The trainer is unchanged after either error.

    Example:
        >>> from datasets import Dataset
        >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> trainer = Trainer(
        ...     GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1)),
        ...     TrainingArguments("run", max_steps=1, save_strategy="no"),
        ...     padwise.Collator(objective="causal"),
        ...     Dataset.from_dict({"input_ids": [[5] * 100, [6, 7], [8, 9]]}),
        ... )
        >>> result = padwise.hf.speed_up(trainer, skip_padding=True).train()
        {'train_runtime': ...}
    """
    skip_padding = flag("skip_padding", skip_padding)
    if optional_flag("share_prefixes", share_prefixes) and not skip_padding:
        raise ValueError("share_prefixes needs skip_padding=True")
    _require_trainer(trainer)
    refusal = None
    try:
        _check(trainer)
    except (TypeError, ValueError) as error:
        if not skip_padding:
            error.args = (f"{error}. With skip_padding=True, it speeds up the models all the same",)
            raise
        refusal = str(error)
    if skip_padding:
        from padwise.hf._skipping import _in_trainer  # This imports torch.

        _in_trainer.install(trainer, share_prefixes, refusal)
    if refusal is not None:
        return trainer
    attributes = vars(trainer)
    # A plain `speed_up` does not undo an earlier one that skips padding.
    skipped = getattr(attributes.get("_get_dataloader"), "keeps_random_masks", False)
    attributes["_get_dataloader"] = _DataLoaderMaker(trainer, skip_padding or skipped)
    attributes.pop("_eval_dataloaders", None)
    return trainer


def _require_trainer(trainer: object) -> None:
    import transformers

    require_version("transformers", "speed_up")
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"speed_up needs a transformers.Trainer, not {type(trainer).__name__}")


def _check(trainer: object) -> None:
    """Raises if the trainer, its collator or a dataset cannot be sped up, and changes nothing."""
    _check_loads_plainly(trainer)
    # The checks run on a copy, because a trainer caches its model's signature when it first removes
    # columns.
    duplicate: Any = copy.copy(trainer)
    _collator(duplicate)
    evaluated = duplicate.eval_dataset
    evaluated = evaluated.values() if isinstance(evaluated, dict) else [evaluated]
    for dataset in (duplicate.train_dataset, *evaluated):
        if dataset is not None:
            _open(duplicate, dataset, None)


def _check_loads_plainly(trainer: object) -> None:
    """Raises `TypeError` unless `trainer` loads data by the stock methods."""
    import transformers

    kind = type(trainer)
    for name in _LOADING_METHODS:
        stock, method = getattr(transformers.Trainer, name, None), getattr(trainer, name, None)
        if stock is None:
            raise TypeError(f"speed_up does not know transformers {transformers.__version__}")
        if (
            not isinstance(method, _DataLoaderMaker)
            and getattr(method, "__func__", None) is not stock
        ):
            raise TypeError(
                f"cannot speed up {kind.__name__}, which loads data with its own {name}(); "
                "use padwise.Dataset and padwise.hf.convert there"
            )


class _DataLoaderMaker(Picklable):
    """The replacement for the `_get_dataloader` method of one trainer.

    It holds the trainer by a weak reference. A strong one would form a cycle, and the model and the
    workers would outlive `del trainer`.
    """

    _pickled = Pickled("hf.loader maker", "keeps_random_masks")

    def __init__(self, trainer: object, keeps_random_masks: bool = False) -> None:
        self._trainer = weakref.ref(trainer)
        self.keeps_random_masks = keeps_random_masks
        #: The random state for each collator seed, shared by all loaders. A seeded stock collator
        #: does not start over with each new loader, so its converted forms must not either.
        self._seeds: dict[int | None, Seeds] = {}

    def _to_data(self) -> dict[str, Any]:
        return super()._to_data() | {"trainer": self._trainer()}

    def _from_data(self, data: dict[str, Any]) -> None:
        _DataLoaderMaker.__init__(self, **data)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A shallow copy of the trainer shares this object. `sampler_fn` is a bound method, so it
        # tells which of the trainers is calling.
        caller = getattr(kwargs.get("sampler_fn"), "__self__", None)
        trainer = caller if getattr(caller, "_get_dataloader", None) is self else self._trainer()
        return _get_dataloader(trainer, self._seeds, self.keeps_random_masks, *args, **kwargs)


class _WhileUnchanged:
    """Calls the converted collator as long as the stock one has the settings that were converted.

    If a callback changes the stock collator or its tokenizer, this warns and calls the stock one.
    """

    def __init__(self, stock: Any, converted: Any) -> None:
        self._stock, self._converted = stock, converted
        self._converted_from = self._settings()

    def _settings(self) -> list[object]:
        tokenizer = self._converted.tokenizer
        return [
            *(getattr(self._stock, name, None) for name in self._converted.settings),
            *(getattr(tokenizer, name, None) for name in ("padding_side", "pad_token")),
        ]

    def __call__(self, rows: Any) -> Any:
        if self._settings() == self._converted_from:
            return self._converted(rows)
        warnings.warn(
            "padwise takes the slow path: the collator or its tokenizer changed while in use",
            stacklevel=1,
        )
        return self._stock(rows)


class _WithDecoderInputs:
    """Adds `decoder_input_ids` to a `Collator`'s batches, as `DataCollatorForSeq2Seq` does.

    A model makes them from the labels, but a trainer that computes the loss keeps those from it.
    """

    def __init__(self, collator: Collator, prepare: Callable[..., Any]) -> None:
        self._collator, self._prepare = collator, prepare

    def __call__(self, rows: Any) -> Any:
        batch = self._collator(rows)
        if DECODER_INPUT_IDS not in batch and getattr(batch.get(LABELS), "ndim", 0) == 2:
            batch[DECODER_INPUT_IDS] = self._prepare(labels=batch[LABELS])
        return batch


def _get_dataloader(
    trainer: Any,
    seeds: dict[int | None, Seeds],
    keeps_random_masks: bool,
    dataset: Any,
    description: str,
    batch_size: int,
    sampler_fn: Callable[[Any], Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Calls the stock `_get_dataloader` with padwise's dataset and collator, where it can.

    With `keeps_random_masks`, a stock collator that masks tokens at random stays in use.
    """
    stock = collator = trainer.data_collator
    try:
        rows, dataset, collator = _open(trainer, dataset, description)
    except (TypeError, ValueError) as error:
        # This dataset or collator came after `speed_up`. The trainer may still be able to use it.
        warn(f"padwise leaves the {description.lower()} set on the slow path: {error}")
    else:
        if collator._seeds and keeps_random_masks:
            # A converted collator draws other masks, and `skip_padding` promises the same loss.
            collator = stock
        if collator is not stock:
            if collator._seeds:
                collator._seeds = seeds.setdefault(stock.seed, collator._seeds)
            collator = _WhileUnchanged(stock, collator)
        elif isinstance(stock, Collator) and (prepare := decoder_inputs_of(trainer.model)):
            collator = _WithDecoderInputs(stock, prepare)
        if sampler_fn is not None and _samples_by_length(trainer.args):
            sampler_fn = functools.partial(_sampler, trainer, sampler_fn, rows)
    trainer.data_collator = collator
    try:
        return type(trainer)._get_dataloader(
            trainer, dataset, description, batch_size, sampler_fn, *args, **kwargs
        )
    finally:
        trainer.data_collator = stock


def _collator(trainer: Any) -> Collator:
    collator = trainer.data_collator
    return collator if isinstance(collator, Collator) else convert(collator)


def _open(trainer: Any, dataset: Any, description: str | None) -> tuple[Any, Dataset, Collator]:
    """Returns the dataset as the trainer would use it, its padwise `Dataset`, and the collator."""
    collator = _collator(trainer)
    if isinstance(dataset, Dataset):
        rows = fast = dataset
    elif huggingface.is_a(dataset, "Dataset") and type(dataset).__module__.startswith("datasets."):
        rows = trainer._remove_unused_columns(dataset, description=description)
        fast = _with_needed_columns(rows, dataset, collator)
        _check_format(rows, fast, collator)
    else:
        raise TypeError(
            "speed_up needs a plain datasets.Dataset or a padwise.Dataset, "
            f"not {type(dataset).__name__}"
        )
    if collator is not trainer.data_collator:
        _try_out(collator, fast, getattr(trainer.data_collator, "padding", None) == "max_length")
    return rows, fast, collator


def _check_format(rows: Any, fast: Dataset, collator: Collator) -> None:
    """Raises `ValueError` if the format of a `datasets.Dataset` would change the batches."""
    form = rows.format
    changes_rows = form["type"] not in (None, "torch", "numpy") or bool(form["format_kwargs"])
    if form["type"] and isinstance(collator, Default):
        changes_rows |= any(_retypes_label(form["type"], field) for field in fast.schema)
    if changes_rows:
        raise ValueError(
            f"the dataset's format ({form['type']}, {form['format_kwargs']}) changes its rows; "
            "remove it with .with_format(None)"
        )


def _retypes_label(format_type: str, field: Any) -> bool:
    """Returns whether a dataset's format changes the default collator's labels for `field`.

    That collator picks the labels' dtype by different rules for tensors, arrays and Python values.
    """
    if field.name not in LABEL_ALIASES:
        return False
    leaf, usual_depth = Leaf.of((field.name,), field.type), LABEL_ALIASES.index(field.name)
    if format_type == "numpy":
        return leaf.kind == "bool" or (leaf.kind == "int" and takes_numpy_ints_for_floats())
    return leaf.depth > usual_depth or (leaf.kind == "bool" and usual_depth > 0)


def _with_needed_columns(rows: Any, dataset: Any, collator: Collator) -> Dataset:
    """Opens `rows`, with the columns of `dataset` that the trainer removed but a batch needs."""
    fast = Dataset(rows)
    needed = needed_columns(collator._options, dataset.column_names)
    removed = [name for name in needed if name not in fast.column_names]
    return Dataset(dataset, columns=[*fast.column_names, *removed]) if removed else fast


def _try_out(collator: Collator, dataset: Dataset, has_fixed_width: bool) -> None:
    """Raises now the errors that would come in the middle of training, where that is cheap."""
    view = view_of(dataset)
    collator._recipe(view)
    if has_fixed_width and len(view):
        # In a batch of its own, the stock collator lets a row exceed the width.
        for column in view.columns.values():
            if column.role in ("tokens", "labels"):
                longest = view.token_counts(column).argmax()
                collator._run(view, [longest], seed=0)


def _samples_by_length(args: Any) -> bool:
    strategy = getattr(args, "train_sampling_strategy", None)
    return strategy in _SAMPLING_BY_LENGTH or bool(getattr(args, "group_by_length", False))


def _sampler(trainer: Any, sampler_fn: Callable[[Any], Any], rows: Any, fast: Dataset) -> Any:
    """Returns the trainer's own sampler, but spares it the pass over all rows to measure them."""
    processor, stored = trainer.processing_class, trainer.args.length_column_name
    ids = INPUT_IDS if processor is None else processor.model_input_names[0]
    leaves = view_of(fast).fields
    if rows is not fast and stored in leaves:
        if leaves[stored].kind != "int" or leaves[stored].depth:
            return sampler_fn(rows)
        lengths = fast[stored].to_numpy()
    elif ids in leaves:
        lengths = fast.lengths(ids)
    else:
        return sampler_fn(rows)
    return sampler_fn(_Lengths(ids, lengths.tolist()))


class _Lengths:
    """Stands in for a dataset, for a sampler that only asks for `len(row[column])`."""

    def __init__(self, column: str, lengths: Sequence[int]) -> None:
        self._column, self._lengths = column, lengths

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, index: int) -> dict[str, range]:
        return {self._column: range(self._lengths[index])}

    def __iter__(self) -> Iterator[dict[str, range]]:
        return ({self._column: range(length)} for length in self._lengths)

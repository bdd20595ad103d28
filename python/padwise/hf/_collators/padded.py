"""The collators of `transformers` that are built on `tokenizer.pad`."""

from collections.abc import Collection, Iterable
from typing import Any, ClassVar, SupportsIndex, Unpack

import numpy as np

from padwise._collate.batch import Batch
from padwise._collate.builder import Group
from padwise._collate.masking import MaskedLM
from padwise._collate.options import Keywords
from padwise._collate.spec import Padding, Words
from padwise._data.view import View
from padwise._errors import DataError
from padwise._schema.names import (
    ATTENTION_MASK,
    DECODER_INPUT_IDS,
    IGNORED_LABEL,
    INPUT_IDS,
    LABEL_ALIASES,
    LABELS,
    OFFSET_MAPPING,
    SPECIAL_TOKENS_MASK,
    TOKEN_TYPE_IDS,
)
from padwise._util import arguments
from padwise._util.optional import is_older_than
from padwise._util.pickling import Pickled
from padwise.hf._collators.base import Converted, StockBuilder

_LABEL = LABEL_ALIASES[0]


class _TokenizerPadded(Converted):
    """Pads the ids and the three columns that `tokenizer.pad` knows, and stacks all others."""

    _pickled = Pickled(
        "hf.tokenizer padded", "_has_mask", "_pad_id", "_pad_type", "_multiple", "_strategy"
    )

    settings: ClassVar[tuple[str, ...]] = (
        "tokenizer",
        "padding",
        "max_length",
        "pad_to_multiple_of",
    )

    def __init__(self, stock: Any, **options: Unpack[Keywords]) -> None:
        from transformers.tokenization_utils_base import LARGE_INTEGER

        tokenizer = stock.tokenizer
        _check_pads_plainly(tokenizer)
        super().__init__(stock, **options)
        self._ids = tokenizer.model_input_names[0]
        self._has_mask = ATTENTION_MASK in tokenizer.model_input_names
        self._pad_id, self._pad_type = tokenizer.pad_token_id, tokenizer.pad_token_type_id
        self._multiple = arguments.optional_integer(
            "pad_to_multiple_of", stock.pad_to_multiple_of, 1
        )
        self._strategy = _strategy(getattr(stock, "padding", True))
        if self._strategy == "longest":
            self._padding = self._pad_to(None)
        elif self._strategy == "max_length" and stock.max_length is not None:
            self._padding = self._pad_to(stock.max_length)
        elif self._strategy == "max_length" and tokenizer.model_max_length <= LARGE_INTEGER:
            self._padding = self._pad_to(tokenizer.model_max_length)
        if self._padding and self._pad_id is None:
            raise ValueError(
                f"{type(stock).__name__} needs a tokenizer with a pad token; "
                "tokenizer.pad_token = tokenizer.eos_token gives it one"
            )

    def _pad_to(self, max_length: int | None) -> Padding:
        """Returns the padding to `max_length`, or to the longest row if that is None.

        The width is rounded up to `pad_to_multiple_of`, so with a multiple of 8 and a `max_length`
        of 10, a row may have up to 16 tokens.
        """
        padding: Padding = {"side": self._options.padding_side, "multiple": self._multiple}
        if max_length is None:
            return padding
        width = arguments.integer("max_length", max_length)
        width += -width % (self._multiple or 1)
        return {**padding, "max_length": width, "to_max_length": True}

    def _pad(
        self, builder: StockBuilder, without: Collection[str | None] = (), depth: int = 1
    ) -> Group:
        """Adds what `tokenizer.pad` makes of all columns but `without`, and returns the group."""
        group = builder.group(self._padding)
        builder.copy(group, self._ids, depth=depth, pad=self._pad_id or 0)
        pads = {TOKEN_TYPE_IDS: self._pad_type, SPECIAL_TOKENS_MASK: 1}
        if self._has_mask:
            pads[ATTENTION_MASK] = 0
        for name in builder.found:
            if name in without or name == self._ids:
                continue
            if name in pads and self._padding:
                builder.copy(group, name, depth=depth, pad=pads[name])
            else:
                builder.stack(name)
        if self._has_mask and ATTENTION_MASK not in builder.found:
            group.add((ATTENTION_MASK,), "mask", 0, "int64")
        return group


def _check_pads_plainly(tokenizer: Any) -> None:
    """Raises `TypeError` if the tokenizer overrides `pad` or `_pad`."""
    from transformers import PreTrainedTokenizerBase

    for name in ("pad", "_pad"):
        method = getattr(getattr(tokenizer, name, None), "__func__", None)
        if method is not getattr(PreTrainedTokenizerBase, name):
            raise TypeError(
                f"cannot convert a collator over {type(tokenizer).__name__}, "
                "which pads by rules of its own"
            )


def _strategy(padding: Any) -> str:
    from transformers.utils import PaddingStrategy

    if isinstance(padding, bool):
        return "longest" if padding else "do_not_pad"
    return str(PaddingStrategy(padding).value)


def _label_name(names: Collection[str]) -> str | None:
    return next((name for name in (_LABEL, LABELS) if name in names), None)


class WithPadding(_TokenizerPadded):
    _pickled = Pickled("hf.with padding")

    def _add_outputs(self, builder: StockBuilder) -> None:
        self._pad(builder)

    def _finish(self, batch: Batch) -> None:
        for alias in LABEL_ALIASES:
            if alias in batch:
                batch[LABELS] = batch.pop(alias)


class ForTokenClassification(_TokenizerPadded):
    _pickled = Pickled("hf.token classification", "_label_pad", "_takes_only_integers")

    settings = (*_TokenizerPadded.settings, "label_pad_token_id")
    _takes_only_integers = False

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self._label_pad = stock.label_pad_token_id
        is_old = is_older_than("transformers", "5.16")
        self._takes_only_integers = is_old and stock.return_tensors == "np"

    def _add_outputs(self, builder: StockBuilder) -> None:
        name = _label_name(builder.found)
        for other, leaf in builder.found.items() if name and self._takes_only_integers else ():
            if other == _LABEL or (other != name and leaf.kind != "int"):
                raise DataError(
                    'before transformers 5.16, return_tensors="np" casts or repeats the column '
                    f"{other!r}; rename or remove it, or upgrade transformers"
                )
        self._pad(builder, without=[name])
        if name:
            # The labels get a grid of their own, because a row may have fewer labels than tokens.
            group = builder.group(self._padding or {"side": self._options.padding_side})
            builder.copy(group, name, depth=1, dtype="int64", pad=self._label_pad)

    def _finish(self, batch: Batch) -> None:
        name = _label_name(batch)
        if name is None or (missing := batch[self._ids].shape[1] - batch[name].shape[1]) == 0:
            return
        if missing < 0:
            raise DataError(f"column {name!r} has a row that is longer than any in {self._ids!r}")
        sides = (missing, 0) if self._options.padding_side == "left" else (0, missing)
        labels = np.pad(np.asarray(batch[name]), [(0, 0), sides], constant_values=self._label_pad)
        batch[name] = self._as_output(labels)


class ForSeq2Seq(_TokenizerPadded):
    _pickled = Pickled("hf.seq2seq", "_label_pad", "_model", "_label_padding")

    settings = (*_TokenizerPadded.settings, "label_pad_token_id", "model")

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self._label_pad = stock.label_pad_token_id
        # The model is kept only if it makes decoder inputs, so that workers get no needless copy.
        shifts = hasattr(stock.model, "prepare_decoder_input_ids_from_labels")
        self._model = stock.model if shifts else None
        # Unlike the ids, labels never fall back on the tokenizer's limit.
        width = stock.max_length if self._strategy == "max_length" else None
        self._label_padding = None if self._strategy == "do_not_pad" else self._pad_to(width)

    def _add_outputs(self, builder: StockBuilder) -> None:
        name = _label_name(builder.found)
        self._pad(builder, without=[name, LABELS])
        if name and name not in builder.unset:
            group = builder.group(self._label_padding)
            builder.copy(group, name, to=LABELS, depth=1, dtype="int64", pad=self._label_pad)

    def _finish(self, batch: Batch) -> None:
        labels = batch.setdefault(LABELS, None)
        if labels is not None and self._model is not None:
            shift = self._model.prepare_decoder_input_ids_from_labels
            batch[DECODER_INPUT_IDS] = shift(labels=labels)


class ForMultipleChoice(_TokenizerPadded):
    _pickled = Pickled("hf.multiple choice")

    supports_numpy = False

    def _add_outputs(self, builder: StockBuilder) -> None:
        name = _label_name(builder.found) or LABELS
        self._pad(builder, without=[name, LABELS], depth=2)
        builder.stack(name, to=LABELS, dtype="int64")

    def _run(self, view: View, indices: Iterable[Any], seed: int | None = None) -> Batch:
        positions = view.positions(indices)
        batch = super()._run(view, positions, seed)
        # A row with fewer choices is refused, since the core fills the missing ones with padding.
        choices = view.select(positions).lengths(view.fields[self._ids])
        if len(odd := np.flatnonzero(choices != choices[:1])):
            row = view.describe_position(positions[odd[0]])
            raise DataError(
                f"column {self._ids!r}, {row}: has {choices[odd[0]]} choices, "
                f"but the first row of its batch has {choices[0]}"
            )
        return batch

    def _finish(self, batch: Batch) -> None:
        outer = batch[self._ids].shape[:2]
        for name, tensor in batch.items():
            if name != LABELS and tensor.shape[:2] != outer:
                raise DataError(f"column {name!r} needs a value for each choice; remove it")
            if name != LABELS and tensor.ndim != 3:
                batch[name] = tensor.reshape(*outer, -1)


class ForLanguageModeling(_TokenizerPadded):
    _pickled = Pickled("hf.language modeling", "_whole_word", "_special_ids")

    settings = (
        "tokenizer",
        "mlm",
        "whole_word_mask",
        "mlm_probability",
        "mask_replace_prob",
        "random_replace_prob",
        "pad_to_multiple_of",
        "seed",
    )

    def __init__(self, stock: Any) -> None:
        objective = None
        if stock.mlm:
            objective = MaskedLM(
                stock.mlm_probability,
                mask_replace_prob=stock.mask_replace_prob,
                random_replace_prob=stock.random_replace_prob,
                seed=stock.seed,
            )
        super().__init__(stock, objective=objective)
        self._whole_word = stock.whole_word_mask
        self._special_ids = _special_ids(stock.tokenizer) if stock.mlm else []

    def _run_on(self, data: Any, indices: Iterable[SupportsIndex] | None) -> Batch:
        """Also accepts a list of bare id sequences, whose batch gets no attention mask."""
        if not (isinstance(data, list) and data and _is_bare_row(data[0])):
            return super()._run_on(data, indices)
        batch = super()._run_on({INPUT_IDS: data}, indices)
        batch.pop(ATTENTION_MASK, None)
        return batch

    def _add_outputs(self, builder: StockBuilder) -> None:
        group = self._pad(builder, without=[LABELS, SPECIAL_TOKENS_MASK, OFFSET_MAPPING])
        if self._options.objective is None:
            group.add((LABELS,), "values", 0, "int64", IGNORED_LABEL)
            return
        words: Words | None = None
        if self._whole_word:
            offsets = group.read(builder.leaf(OFFSET_MAPPING, 2), features=(2,))
            words = {"starts": [], "offsets_input": offsets, "split_overlaps": True}
        if SPECIAL_TOKENS_MASK in builder.found:
            # A stored mask says which tokens are special, so the list of special ids is not used.
            special = group.read(builder.leaf(SPECIAL_TOKENS_MASK, 1))
            group.add_masked_labels(IGNORED_LABEL, [], special, words)
        else:
            group.add_masked_labels(IGNORED_LABEL, self._special_ids, None, words)

    def _finish(self, batch: Batch) -> None:
        if self._options.objective is None:
            # The stock collator ignores every label that equals the pad id, even for a real token.
            # So an end-of-text token that doubles as padding is never a target.
            labels = np.asarray(batch[LABELS])
            np.copyto(labels, IGNORED_LABEL, where=labels == self._pad_id)


def _special_ids(tokenizer: Any) -> list[int]:
    """Returns the ids that the stock collator never masks.

    Like the stock collator, this asks `get_special_tokens_mask`, which tokenizers may override.
    """
    ids = list(range(max(len(tokenizer), max(tokenizer.all_special_ids) + 1)))
    flags = tokenizer.get_special_tokens_mask(ids, already_has_special_tokens=True)
    return [id for id, is_special in zip(ids, flags, strict=True) if is_special]


def _is_bare_row(row: object) -> bool:
    """Returns whether `row` is a sequence of ids, and not a dict that holds one."""
    return isinstance(row, list | tuple) or getattr(row, "ndim", 0) == 1

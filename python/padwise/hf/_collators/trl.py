"""TRL's collators for supervised fine-tuning and for preferences.

Their batches differ between TRL versions even where their options do not. So each stock collator
and its converted form are both run on a few sample rows. Options or columns for which their batches
differ are refused.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from padwise._collate.batch import Batch
from padwise._collate.recipe import NO_EVIDENCE, Evidence, Recipe
from padwise._collate.spec import Side
from padwise._data.view import View
from padwise._errors import DataError
from padwise._schema.names import (
    ASSISTANT_MASKS,
    ATTENTION_MASK,
    COMPLETION_IDS,
    COMPLETION_MASK,
    CU_SEQ_LENS,
    IGNORED_LABEL,
    INPUT_IDS,
    LABELS,
    PROMPT_IDS,
    REFERENCE_LOGPS,
    SEQ_LENGTHS,
    USE_CACHE,
)
from padwise._util import arguments
from padwise._util.optional import installed_version
from padwise._util.pickling import Pickled
from padwise.hf._collators.base import Converted, StockBuilder

#: TRL repeats the last entry of `cu_seq_lens` until its length is a multiple of this.
_OFFSETS_MULTIPLE = 16
_CUT_SIDES: dict[str, Side] = {"keep_start": "right", "keep_end": "left"}
_REMEDY = "keep the stock collator, or install TRL 1.20, which padwise matches"


class _Trl(Converted):
    _pickled = Pickled("hf.trl", "_pad_id", "_multiple", "_unmatched")

    supports_numpy = False

    #: Two sample rows of the columns that every row has.
    _usual_columns: ClassVar[Mapping[str, list[Any]]]
    #: Two sample rows of the columns that a row may have in addition.
    _further_columns: ClassVar[Mapping[str, list[Any]]]
    #: The further columns for which the stock collator builds other batches than this one.
    _unmatched: frozenset[str] = frozenset()

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self._pad_id = arguments.integer("pad_token_id", stock.pad_token_id, -arguments.INT64_MAX)
        self._multiple = arguments.optional_integer(
            "pad_to_multiple_of", stock.pad_to_multiple_of, 1
        )

    def _match(self, stock: Any) -> None:
        """Compares this collator with `stock` on the sample rows.

        A difference on the usual columns raises `TypeError`. A further column that causes a
        difference is only recorded, and `_recipe` refuses data that has it.
        """
        if keys := self._differences(stock, self._usual_columns):
            raise TypeError(
                f"cannot convert this {type(stock).__name__}: with these options, TRL "
                f"{installed_version('trl')} builds other {keys} than padwise; {_REMEDY}"
            )
        self._unmatched = frozenset(
            name
            for name, cells in self._further_columns.items()
            if self._differences(stock, {**self._usual_columns, name: cells})
        )

    def _differences(self, stock: Any, columns: Mapping[str, list[Any]]) -> list[str]:
        """Returns the keys at which the two collators' batches of `columns` differ."""
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        ours = _described(self(rows))
        try:
            theirs = _described(stock(rows))
        except Exception:  # The stock collator expects other columns.
            theirs = {}
        return sorted(
            key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)
        )

    def _recipe(self, view: View, evidence: Evidence = NO_EVIDENCE) -> Recipe:
        for name in self._unmatched & view.fields.keys():
            raise DataError(
                f"with the column {name!r}, this release of TRL builds other batches than padwise; "
                f"{_REMEDY}"
            )
        return super()._recipe(view, evidence)


def _described(batch: Mapping[str, Any]) -> dict[str, object]:
    """Returns `batch` in a form that `==` can compare, with each tensor as its dtype and values.

    All float dtypes count as the same, since they depend on `torch.set_default_dtype`.
    """
    return {
        key: (value.is_floating_point() or value.dtype, value.tolist())
        if hasattr(value, "is_floating_point")
        else value
        for key, value in batch.items()
        if key != USE_CACHE
    }


class ForSupervision(_Trl):
    _pickled = Pickled("hf.supervision", "_padding_free", "_has_positions")

    settings = ("pad_token_id", "padding_free", "return_position_ids", "pad_to_multiple_of")
    _usual_columns: ClassVar = {INPUT_IDS: [[3, 4, 5, 6, 7], [8, 9]]}
    _further_columns: ClassVar = {
        LABELS: [[IGNORED_LABEL, 14, 15, 16, 17], [18, 19]],
        SEQ_LENGTHS: [[2, 3], [2]],
        COMPLETION_MASK: [[0, 0, 1, 1, 0], [0, 1]],
        ASSISTANT_MASKS: [[0, 0, 1, 1, 0], [0, 1]],
        ATTENTION_MASK: [[1, 1, 1, 1, 0], [1, 1]],
    }

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self._padding_free = bool(stock.padding_free)
        self._padding = {"multiple": self._multiple, "joined": self._padding_free}
        self._has_positions = getattr(stock, "return_position_ids", False)
        self._match(stock)

    def _add_outputs(self, builder: StockBuilder) -> None:
        group = builder.group(self._padding)
        builder.copy(group, INPUT_IDS, depth=1, pad=self._pad_id)
        targets = LABELS if LABELS in builder.found else INPUT_IDS
        if self._padding_free or SEQ_LENGTHS in builder.found:
            group.add_causal_labels(group.read(builder.leaf(targets, 1)), IGNORED_LABEL)
            group.add_positions()
            lengths = builder.found.get(SEQ_LENGTHS)
            group.add_documents(lengths, flash_attn_kwargs=True, seq_idx=True)
            return
        builder.copy(builder.group(self._padding), targets, to=LABELS, depth=1, pad=IGNORED_LABEL)
        if self._has_positions:
            group.add_positions()
        group.add((ATTENTION_MASK,), "mask", 0, "int64")

    def _finish(self, batch: Batch) -> None:
        if CU_SEQ_LENS[0] in batch:
            offsets = np.asarray(batch[CU_SEQ_LENS[0]])
            repeats = offsets[-1:].repeat(-len(offsets) % _OFFSETS_MULTIPLE)
            padded = self._as_output(np.concatenate([offsets, repeats]))
            batch.update(dict.fromkeys(CU_SEQ_LENS, padded))


class ForPreference(_Trl):
    """Gives all prompts with their chosen completions, then all with their rejected ones."""

    _pickled = Pickled("hf.preference")

    settings = ("pad_token_id", "max_length", "truncation_mode", "pad_to_multiple_of")
    _ids = PROMPT_IDS
    _usual_columns: ClassVar = {
        PROMPT_IDS: [[3, 4, 5], [6]],
        COMPLETION_IDS[0]: [[7, 8], [9]],
        COMPLETION_IDS[1]: [[10], [11, 12, 13, 14]],
    }
    _further_columns: ClassVar = {name: [-0.5, -1.5] for name in REFERENCE_LOGPS}

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        max_length = arguments.optional_integer("max_length", stock.max_length, 1)
        self._padding = {"multiple": self._multiple, "max_length": max_length}
        if max_length is not None:
            mode = arguments.choice("truncation_mode", stock.truncation_mode, tuple(_CUT_SIDES))
            self._padding["truncation"] = _CUT_SIDES[mode]
        self._match(stock)

    def _add_outputs(self, builder: StockBuilder) -> None:
        prompt = builder.leaf(PROMPT_IDS, 1)
        completions = [builder.leaf(name, 1) for name in COMPLETION_IDS]
        group = builder.group(self._padding)
        ids = group.read_joined(
            [[(prompt, None), (completion, None)] for completion in completions]
        )
        is_completion = group.read_joined(
            [[(prompt, 0), (completion, 1)] for completion in completions]
        )
        group.add((INPUT_IDS,), "values", ids, "int64", self._pad_id)
        group.add((ATTENTION_MASK,), "mask", ids, "int64")
        group.add((COMPLETION_MASK,), "values", is_completion, "int64")
        for name in REFERENCE_LOGPS:
            if name in builder.found:
                builder.stack(name)

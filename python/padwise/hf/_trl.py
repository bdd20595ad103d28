"""TRL's collators for supervised fine-tuning and for preferences."""

from typing import Any

import numpy as np

from padwise._collate._batch import Batch
from padwise._collate._spec import Side
from padwise._schema._columns import (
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
)
from padwise._util import _arguments
from padwise.hf._converted import Converted, StockBuilder

#: TRL repeats the last entry of `cu_seq_lens` until their number is a multiple of this.
_OFFSETS_MULTIPLE = 16
_CUT_SIDES: dict[str, Side] = {"keep_start": "right", "keep_end": "left"}


class _Trl(Converted):
    supports_numpy = False

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self._pad_id = _arguments.integer("pad_token_id", stock.pad_token_id, -_arguments.INT64_MAX)
        self._multiple = _arguments.optional_integer(
            "pad_to_multiple_of", stock.pad_to_multiple_of, 1
        )


class ForSupervision(_Trl):
    settings = ("pad_token_id", "padding_free", "return_position_ids", "pad_to_multiple_of")

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self._padding_free = bool(stock.padding_free)
        self._padding = {"multiple": self._multiple, "joined": self._padding_free}
        self._has_positions = getattr(stock, "return_position_ids", False)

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
    """Gives each prompt with its chosen completion, then each with its rejected one."""

    settings = ("pad_token_id", "max_length", "truncation_mode", "pad_to_multiple_of")
    _ids = PROMPT_IDS

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        max_length = _arguments.optional_integer("max_length", stock.max_length, 1)
        self._padding = {"multiple": self._multiple, "max_length": max_length}
        if max_length is not None:
            mode = _arguments.choice("truncation_mode", stock.truncation_mode, tuple(_CUT_SIDES))
            self._padding["truncation"] = _CUT_SIDES[mode]

    def _add_outputs(self, builder: StockBuilder) -> None:
        prompt = builder.leaf(PROMPT_IDS, 1)
        completions = [builder.leaf(name, 1) for name in COMPLETION_IDS]
        group = builder.group(self._padding)
        ids = group.read_joined([[(prompt, None), (each, None)] for each in completions])
        is_completion = group.read_joined([[(prompt, 0), (each, 1)] for each in completions])
        group.add((INPUT_IDS,), "values", ids, "int64", self._pad_id)
        group.add((ATTENTION_MASK,), "mask", ids, "int64")
        group.add((COMPLETION_MASK,), "values", is_completion, "int64")
        for name in REFERENCE_LOGPS:
            if name in builder.found:
                builder.stack(name)

"""TRL's collators for supervised fine-tuning and for preferences."""

from typing import Any

import numpy as np

from padwise import _arguments, _inputs
from padwise._batch import Batch
from padwise._collator import Cost
from padwise._columns import (
    ATTENTION_MASK,
    COMPLETION_IDS,
    COMPLETION_MASK,
    CU_SEQ_LENS,
    IGNORED_LABEL,
    INPUT_IDS,
    LABELS,
    POSITION_IDS,
    PROMPT_IDS,
    REFERENCE_LOGPS,
    SEQ_IDX,
    SEQ_LENGTHS,
)
from padwise._recipe import Group
from padwise.hf._converted import Converted, Layout, token_counts

#: TRL repeats the last entry of `cu_seq_lens` until their number is a multiple of this.
_OFFSETS_MULTIPLE = 16
_CUT_SIDES = {"keep_start": "right", "keep_end": "left"}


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

    def _lay_out(self, layout: Layout) -> None:
        group = layout.group(self._padding)
        layout.copy(group, INPUT_IDS, depth=1, pad=self._pad_id)
        targets = LABELS if LABELS in layout.found else INPUT_IDS
        if self._padding_free or SEQ_LENGTHS in layout.found:
            self._add_documents(layout, group, targets)
            return
        layout.copy(layout.group(self._padding), targets, to=LABELS, depth=1, pad=IGNORED_LABEL)
        if self._has_positions:
            layout.output(group, (POSITION_IDS,), {"positions": 0}, "int64")
        layout.output(group, (ATTENTION_MASK,), {"mask": 0}, "int64")

    def _add_documents(self, layout: Layout, group: Group, targets: str) -> None:
        boundaries: object = "rows"
        if SEQ_LENGTHS in layout.found and layout.packs:
            boundaries = "pieces"
        elif SEQ_LENGTHS in layout.found:
            boundaries = {"column": layout.column(layout.leaf(SEQ_LENGTHS, 1))}
        group.documents = {"boundaries": boundaries}
        labels = {"next_tokens": {"input": layout.read(group, targets, 1), "gates": []}}
        layout.output(group, (LABELS,), labels, "int64", IGNORED_LABEL)
        layout.output(group, (POSITION_IDS,), {"positions": 0}, "int64")
        layout.add_flash_attn_kwargs(group)
        layout.output(group, (SEQ_IDX,), "document_index", "int32")

    def _finish(self, batch: Batch) -> None:
        if CU_SEQ_LENS[0] in batch:
            offsets = np.asarray(batch[CU_SEQ_LENS[0]])
            repeats = offsets[-1:].repeat(-len(offsets) % _OFFSETS_MULTIPLE)
            padded = self._as_output(np.concatenate([offsets, repeats]))
            batch.update(dict.fromkeys(CU_SEQ_LENS, padded))


class ForPreference(_Trl):
    """Gives each prompt with its chosen completion, then each with its rejected one."""

    settings = ("pad_token_id", "max_length", "truncation_mode", "pad_to_multiple_of")

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self._max_length = _arguments.optional_integer("max_length", stock.max_length, 1)
        self._padding = {"multiple": self._multiple, "max_length": self._max_length}
        if self._max_length is not None:
            mode = _arguments.choice("truncation_mode", stock.truncation_mode, tuple(_CUT_SIDES))
            self._padding["truncation"] = _CUT_SIDES[mode]

    def _lay_out(self, layout: Layout) -> None:
        prompt, *completions = (
            layout.column(layout.leaf(name, 1)) for name in (PROMPT_IDS, *COMPLETION_IDS)
        )

        def joined(in_prompt: int | None, in_completion: int | None) -> dict[str, Any]:
            head = {"column": prompt, "constant": in_prompt}
            tails = [{"column": column, "constant": in_completion} for column in completions]
            return {"blocks": [[head, tail] for tail in tails]}

        group = layout.group(self._padding)
        group.inputs += [joined(None, None), joined(0, 1)]
        layout.output(group, (INPUT_IDS,), {"values": 0}, "int64", self._pad_id)
        layout.output(group, (ATTENTION_MASK,), {"mask": 0}, "int64")
        layout.output(group, (COMPLETION_MASK,), {"values": 1}, "int64")
        for name in REFERENCE_LOGPS:
            if name in layout.found:
                layout.stack(name)

    def _cost(self, dataset: _inputs.HasView) -> Cost:
        prompts, chosen, rejected = (
            token_counts(dataset._view, name) for name in (PROMPT_IDS, *COMPLETION_IDS)
        )
        widths = (prompts + np.maximum(chosen, rejected)).clip(0, self._max_length)
        # Each row becomes two.
        return Cost(2 * widths, 2 * (self._multiple or 1), False)

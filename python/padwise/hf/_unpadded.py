"""The collators of `transformers` that do not pad: they stack rows, or join them."""

from typing import Any

import pyarrow as pa

from padwise import _arguments
from padwise._batch import Batch
from padwise._columns import INPUT_IDS, LABEL_ALIASES, LABELS, POSITION_IDS, SEQ_IDX
from padwise._errors import DataError
from padwise.hf._converted import Converted, Layout


class Default(Converted):
    def _lay_out(self, layout: Layout) -> None:
        found = {name: leaf for name, leaf in layout.found.items() if name not in layout.unset}
        # `label` counts as a class if it is one integer, and `label_ids` if it is a list of them.
        for depth, alias in enumerate(LABEL_ALIASES):
            if alias in found and LABELS not in found:
                are_classes = found[alias].kind != "float" and found[alias].depth <= depth
                layout.stack(alias, to=LABELS, dtype="int64" if are_classes else "float32")
                break
        for name, leaf in found.items():
            # Only plain strings: JSON is stored as text, but reaches the stock collator decoded.
            if name not in LABEL_ALIASES and leaf.type not in (pa.string(), pa.large_string()):
                layout.stack(name)


class WithFlattening(Converted):
    settings = (
        "separator_id",
        "return_position_ids",
        "position_ids_start",
        "return_seq_idx",
        "return_flash_attn_kwargs",
    )

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self._padding = {"joined": True}
        self._separator = stock.separator_id
        self._has_positions = stock.return_position_ids
        self._start = _arguments.integer(
            "position_ids_start", getattr(stock, "position_ids_start", 0)
        )
        self._has_seq_idx = stock.return_seq_idx
        self._has_flash_attn_kwargs = stock.return_flash_attn_kwargs

    def _lay_out(self, layout: Layout) -> None:
        group = layout.group(self._padding)
        group.documents = {"boundaries": "rows"}
        targets = layout.copy(group, INPUT_IDS, depth=1, dtype="int64")
        if LABELS in layout.found:
            targets = layout.read(group, LABELS, 1)
        labels = {"next_tokens": {"input": targets, "gates": []}}
        layout.output(group, (LABELS,), labels, "int64", self._separator)
        if self._has_positions:
            layout.output(group, (POSITION_IDS,), {"positions": self._start}, "int64")
        if self._has_seq_idx:
            layout.output(group, (SEQ_IDX,), "document_index", "int32")
        if self._has_flash_attn_kwargs:
            layout.add_flash_attn_kwargs(group)

    def _finish(self, batch: Batch) -> None:
        if not batch[INPUT_IDS].shape[1]:
            raise DataError(f"column {INPUT_IDS!r} is empty in every row of the batch")

"""The collators of `transformers` that do not pad: they stack rows, or join them."""

from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
import pyarrow as pa

from padwise._collate.batch import Batch
from padwise._data.view import View
from padwise._errors import DataError
from padwise._schema.names import INPUT_IDS, LABEL_ALIASES, LABELS, POSITION_IDS, SEQ_LENGTHS
from padwise._util import arguments
from padwise._util.optional import is_older_than
from padwise._util.pickling import Pickled
from padwise.hf._collators.base import Converted, StockBuilder


def takes_numpy_ints_for_floats() -> bool:
    """Returns whether the stock default collator makes floats of labels that are NumPy integers.

    This concerns only the columns `label` and `label_ids`.
    """
    return is_older_than("transformers", "5.22")


def _has_numpy_int_label(row: object) -> bool:
    if type(row) is not dict:
        return False
    label, label_ids = map(row.get, LABEL_ALIASES)
    has_ids = isinstance(label_ids, list | np.ndarray) and np.size(label_ids)
    return isinstance(label_ids[0] if label is None and has_ids else label, np.integer)  # type: ignore[index]


class Default(Converted):
    _pickled = Pickled("hf.default")

    def _run_on(self, data: Any, indices: Iterable[SupportsIndex] | None) -> Batch:
        first = data[0] if isinstance(data, list) and data else None
        if _has_numpy_int_label(first) and takes_numpy_ints_for_floats():
            raise DataError(
                "before transformers 5.22, the default collator makes floats of labels that are "
                "NumPy integers; name the column 'labels', or upgrade transformers"
            )
        return super()._run_on(data, indices)

    def _add_outputs(self, builder: StockBuilder) -> None:
        found = {name: leaf for name, leaf in builder.found.items() if name not in builder.unset}
        # `label` counts as a class if it is one integer, and `label_ids` if it is a list of them.
        for depth, alias in enumerate(LABEL_ALIASES):
            if alias in found and LABELS not in found:
                are_classes = found[alias].kind != "float" and found[alias].depth <= depth
                builder.stack(alias, to=LABELS, dtype="int64" if are_classes else "float32")
                break
        for name, leaf in found.items():
            # The stock collator skips strings. Only plain ones count here: JSON is stored as text
            # too, but reaches the stock collator decoded.
            if name not in LABEL_ALIASES and leaf.type not in (pa.string(), pa.large_string()):
                builder.stack(name)


class WithFlattening(Converted):
    _pickled = Pickled(
        "hf.flattening",
        "_separator",
        "_has_positions",
        "_start",
        "_has_seq_idx",
        "_has_flash_attn_kwargs",
        "_refuses_empty_rows",
    )

    settings = (
        "separator_id",
        "return_position_ids",
        "position_ids_start",
        "return_seq_idx",
        "return_flash_attn_kwargs",
    )
    _refuses_empty_rows = False

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self._padding = {"joined": True}
        self._separator = stock.separator_id
        self._has_positions = stock.return_position_ids
        self._start = arguments.integer(
            "position_ids_start", getattr(stock, "position_ids_start", 0)
        )
        self._has_seq_idx = stock.return_seq_idx
        self._has_flash_attn_kwargs = stock.return_flash_attn_kwargs
        self._refuses_empty_rows = is_older_than("transformers", "5.24")

    def _run(self, view: View, indices: Iterable[Any], seed: int | None = None) -> Batch:
        if not self._refuses_empty_rows:
            return super()._run(view, indices, seed)
        positions = view.positions(indices)
        batch = super()._run(view, positions, seed)
        if not (lengths := view.select(positions).lengths(view.fields[INPUT_IDS])).all():
            raise DataError(
                f"column {INPUT_IDS!r}, {view.describe_position(positions[lengths.argmin()])}: is "
                "empty, and before transformers 5.24 the stock collator gives it a label all the "
                "same; filter out empty rows, or upgrade transformers"
            )
        return batch

    def _add_outputs(self, builder: StockBuilder) -> None:
        group = builder.group(self._padding)
        targets = builder.copy(group, INPUT_IDS, depth=1, dtype="int64")
        if LABELS in builder.found:
            targets = group.read(builder.leaf(LABELS, 1))
        group.add_causal_labels(targets, self._separator)
        if self._has_positions:
            group.add_positions(start=self._start)
        # The stock collator would take a row that is packed already for one document.
        lengths, positions = map(builder.found.get, (SEQ_LENGTHS, POSITION_IDS))
        stored_positions = None
        if positions and positions.is_numeric and positions.depth == 1 and not lengths:
            stored_positions = group.read(positions)
            group.watch_positions(stored_positions, positions, may_mark_documents=True)
        group.add_documents(
            lengths,
            flash_attn_kwargs=self._has_flash_attn_kwargs,
            seq_idx=self._has_seq_idx,
            stored_positions=stored_positions,
        )

    def _finish(self, batch: Batch) -> None:
        if not batch[INPUT_IDS].shape[1]:
            raise DataError(f"column {INPUT_IDS!r} is empty in every row of the batch")

"""Packing a stream, one window of documents at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from padwise import _native
from padwise._data.fragment import Fragment
from padwise._data.pack import document_lengths, pack_view, packable_columns
from padwise._data.packs import PackOptions, PackReport
from padwise._data.source import Source
from padwise._data.source_view import SourceView
from padwise._data.view import CACHED_BATCH_BYTES
from padwise._stream.node import Context, Cursor, Node, Stage, Window
from padwise._stream.policy import Policy
from padwise._util import Integers
from padwise._util.messages import Warnings
from padwise._util.pickling import Picklable, Pickled

# Best fit wastes up to a pack in each window. Very long packs get fewer, to bound the memory.
_PACKS_A_WINDOW = 512
_FEWEST_PACKS_A_WINDOW = 32
_TOKENS_A_WINDOW = 2**23


@dataclass
class PackTally(Picklable):
    _pickled = Pickled("pack tally", "rows_in", "rows_out", "tokens_in", "kept")

    rows_in: int = 0
    rows_out: int = 0
    tokens_in: int = 0
    kept: int = 0


@dataclass(frozen=True, eq=False)
class Pack(Stage):
    _pickled = Pickled("pack stage", "options")

    options: PackOptions

    def describe(self, policy: Policy) -> str:
        it = self.options
        spelled = it.length, it.strategy, it.overflow, it.separator, it.boundaries, it.drop_last
        return f"pack{(*spelled, it.seed)}"

    def report(self, tallies: dict[Node, Any]) -> PackReport:
        tally = tallies.get(self) or PackTally()
        return PackReport.of(
            tally.rows_in, tally.rows_out, tally.tokens_in, tally.kept, self.options.length
        )

    def windows(self, context: Context, place: Any) -> Iterator[Window]:
        tally = context.tallies[self] = PackTally()
        place = place or {"from": None, "skip": 0, "window": 0, "columns": None}
        cursor = Cursor(self.inputs[0], replace(context, by_tokens=True), place["from"])
        # `skip` counts the tokens of the document at the cursor that are in earlier packs.
        skip, number, columns = place["skip"], place["window"], place["columns"]
        warnings = Warnings()
        while not cursor.at_end:
            lengths, is_last = self._measure(cursor, skip)
            view = cursor.peek(len(lengths))
            if columns is None:
                columns = packable_columns(view)
            place = {"from": cursor.place, "skip": skip, "window": number, "columns": columns}

            # The remainder of "concat" stays at the cursor, and opens the next window.
            holds_back = self.options.strategy == "concat" and not is_last
            options = replace(
                self.options,
                seed=_native.mix([self.options.seed, number]),
                drop_last=holds_back or self.options.drop_last,
            )
            with warnings.covering():
                packed = pack_view(view, options, columns, skip=skip)
            assert packed.packs is not None
            report = packed.packs.report
            kept = report.tokens_in - report.tokens_dropped
            rows, skip = _locate(lengths, skip + kept) if holds_back else (len(lengths), 0)

            first_row = tally.rows_out
            tally.rows_in += rows
            tally.rows_out += len(packed)
            tally.tokens_in += kept if holds_back else report.tokens_in
            tally.kept += kept
            if len(packed):
                # Copied out here, once, since the next stage may join this window to others.
                copied = Fragment(list(packed.batches(CACHED_BATCH_BYTES)), "the packs", first_row)
                yield Window(SourceView.of(Source([copied])), place)
            cursor.advance(rows)
            number += 1

    def _measure(self, cursor: Cursor, skip: int) -> tuple[Integers, bool]:
        """The lengths of the documents of the next window, and whether they fall short of it."""
        packs = min(_PACKS_A_WINDOW, _TOKENS_A_WINDOW // self.options.length)
        lengths, missing = [], skip + self.options.length * max(packs, _FEWEST_PACKS_A_WINDOW)
        for view in cursor.ahead():
            own = document_lengths(view, self.options.separator)
            ends = np.cumsum(own)
            lengths.append(own[: np.searchsorted(ends, missing) + 1])
            missing -= int(ends[-1])
            if missing <= 0:
                break
        return np.concatenate(lengths), missing > 0


def _locate(lengths: Integers, token: int) -> tuple[int, int]:
    """How many documents end by `token`, and how far into the next it is."""
    documents = int(np.searchsorted(np.cumsum(lengths), token, "right"))
    return documents, token - int(lengths[:documents].sum())

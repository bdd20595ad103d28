"""Packing a stream, one window of documents at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from padwise import _native, _packing
from padwise._dataset import Dataset
from padwise._packing import PackOptions, PackReport
from padwise._source import Integers, Piece
from padwise._stream._shares import Share
from padwise._stream._windows import BATCH_BYTES, Cursor, Opener, Window

# Best fit wastes up to a pack in each window. Very long packs get fewer, to bound the memory.
_PACKS_A_WINDOW = 512
_FEWEST_PACKS_A_WINDOW = 32
_TOKENS_A_WINDOW = 2**23


@dataclass
class _Tally:
    rows_in: int = 0
    rows_out: int = 0
    tokens_in: int = 0
    kept: int = 0


class Pack:
    def __init__(self, options: PackOptions) -> None:
        self._options = options
        packs = min(_PACKS_A_WINDOW, _TOKENS_A_WINDOW // options.length)
        self._window_tokens = options.length * max(packs, _FEWEST_PACKS_A_WINDOW)
        self._tally = _Tally()

    @property
    def report(self) -> PackReport:
        return PackReport.of(**vars(self._tally), length=self._options.length)

    def identity(self) -> str:
        return f"pack{tuple(vars(self._options).values())}"

    def windows(self, upstream: Opener, epoch: int, share: Share, mark: Any) -> Iterator[Window]:
        tally = self._tally = _Tally()
        mark = mark or {"from": None, "skip": 0, "window": 0, "columns": None}
        cursor = Cursor(upstream, mark["from"])
        # `skip` counts the tokens of the document at the cursor that are in earlier packs.
        skip, number, columns = mark["skip"], mark["window"], mark["columns"]
        while not cursor.at_end:
            lengths, is_last = self._measure(cursor, skip)
            data = cursor.peek(len(lengths))
            if columns is None:
                columns = _packing.packable_columns(data._view)
            mark = {"from": cursor.position, "skip": skip, "window": number, "columns": columns}

            # The remainder of "concat" stays at the cursor, and opens the next window.
            holds_back = self._options.strategy == "concat" and not is_last
            options = replace(
                self._options,
                seed=_native.mix([self._options.seed, number]),
                drop_last=holds_back or self._options.drop_last,
            )
            packed = data._pack(options, columns, warn=number == 0, skip=skip)
            report = packed.report
            kept = report.tokens_in - report.tokens_dropped
            rows, skip = _locate(lengths, skip + kept) if holds_back else (len(lengths), 0)

            first_row = tally.rows_out
            tally.rows_in += rows
            tally.rows_out += len(packed)
            tally.tokens_in += kept if holds_back else report.tokens_in
            tally.kept += kept
            if len(packed):
                # Copied out here, once, since the next stage may join this window to others.
                piece = Piece(list(packed._view.batches(BATCH_BYTES)), "the packs", first_row)
                yield Window(Dataset._from_pieces([piece]), mark)
            cursor.advance(rows)
            number += 1

    def _measure(self, cursor: Cursor, skip: int) -> tuple[Integers, bool]:
        """The lengths of the documents of the next window, and whether they fall short of it."""
        lengths, missing = [], skip + self._window_tokens
        for data in cursor.ahead():
            own = _packing.document_lengths(data._view, self._options.separator)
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

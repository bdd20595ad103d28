"""Mixing streams, which each share does with its own rows of every one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from padwise import _native
from padwise._data._mix_report import MixReport
from padwise._data._mixing import NO_LIMIT, Counts, MixOptions, source_numbers
from padwise._data._source import Fragment, Source
from padwise._data.views import SourceView, View
from padwise._errors import DataError
from padwise._stream._node import Context, Cursor, Node, Window
from padwise._stream._source import progress_of

#: Stands for the row after a source's last. The mix ends when its turn comes.
_END = np.ones(1, np.uint32)


@dataclass
class _Tally:
    rows: int = 0
    tokens: int | None = 0
    #: The passes that are over, and the rows and tokens in them.
    passes: int = 0
    rows_before: int = 0
    tokens_before: int | None = 0


@dataclass(frozen=True, eq=False)
class Mix(Node):
    options: MixOptions

    def identity(self, version: int) -> dict[str, Any]:
        it = self.options
        spelled = it.weights, it.by, it.size, it.seed, it.source_column
        sources = [node.identity(version) for node in self.inputs]
        return {"sources": sources, "stages": [f"mix{spelled!a}"]}

    def report(self, tallies: dict[Node, Any]) -> MixReport:
        own: list[_Tally] = tallies.get(self) or [_Tally() for _ in self.inputs]
        # How long a source is, only its first pass tells.
        passes = [
            it.rows * it.passes / it.rows_before if it.passes else progress_of(node, tallies)
            for it, node in zip(own, self.inputs, strict=True)
        ]
        return self.options.report([it.rows for it in own], [it.tokens for it in own], passes)

    def windows(self, context: Context, place: Any) -> Iterator[Window]:
        options, share = self.options, context.share
        context = replace(context, by_tokens=context.by_tokens or options.by == "tokens")
        places = list(place or [None] * len(self.inputs))
        inputs = [_Input(self, at, context, own) for at, own in enumerate(places)]
        context.tallies[self] = [it.tally for it in inputs]
        limit = NO_LIMIT
        if options.size is not None:
            limit = len(range(share.index, options.size, share.count))
        inputs, is_checked = [it for it in inputs if it.weight], False
        while sum(it.taken for it in inputs) < limit:
            sizes = [it.look_ahead() for it in inputs]
            if not is_checked:
                options.check_columns([(it.number, it.view.schema) for it in inputs if it.view])
                is_checked = True
            for it in inputs:
                places[it.number] = it.place
            place, weights = list(places), [it.weight for it in inputs]
            turns, counts = _native.interleave(sizes, weights, [it.taken for it in inputs], limit)
            if is_last := inputs[turns[-1]].view is None:
                counts[turns[-1]], turns = 0, turns[:-1]
            if len(turns):
                fragments = [it.take(n) for it, n in zip(inputs, counts, strict=True) if n]
                order = np.argsort(np.argsort(turns, kind="stable"))
                yield Window(SourceView.of(Source(fragments, order)), place)
            if is_last:
                return


class _Input:
    """One source within a pass. It starts again as often as `size` needs."""

    def __init__(self, mix: Mix, number: int, context: Context, place: Any) -> None:
        self.number, self.weight = number, mix.options.weights[number]
        self._node, self._options, self._context = mix.inputs[number], mix.options, context
        self.tally = _Tally(*place["tally"]) if place else _Tally()
        #: The rows at the cursor, or None once the source has ended.
        self.view: View | None = None
        self._tokens: Counts | None = None
        has_ended = place is not None and place["from"] is None
        self._cursor = None if has_ended else self._open(place and place["from"])

    def _open(self, place: Any) -> Cursor:
        context = self._context
        if passes := self.tally.passes:
            # Small, since `datasets` adds it to an epoch of its own.
            epoch = _native.mix([self._options.seed, context.epoch, passes]) % 2**31
            context = replace(context, epoch=epoch)
        return Cursor(self._node, context, place)

    @property
    def taken(self) -> int:
        return self.tally.rows if self._options.by == "rows" else self.tally.tokens or 0

    @property
    def place(self) -> dict[str, Any]:
        it = self.tally
        counts = [it.rows, it.tokens, it.passes, it.rows_before, it.tokens_before]
        return {"from": self._cursor and self._cursor.place, "tally": counts}

    def look_ahead(self) -> Counts:
        """What each of the next rows counts."""
        while self._cursor and self._cursor.at_end:
            self._end_pass()
        if self._cursor is None:
            return _END
        if self.view is None:
            self.view = next(self._cursor.ahead())
            tokens = self._options.tokens(self.view, self.number)
            self._tokens = None if tokens is None else tokens.astype(np.uint32)
        if self._tokens is None or self._options.by == "rows":
            return np.ones(len(self.view), np.uint32)
        return self._tokens

    def _end_pass(self) -> None:
        tally, options, share = self.tally, self._options, self._context.share
        has_no_tokens = options.by == "tokens" and tally.tokens == tally.tokens_before
        if tally.rows == tally.rows_before or has_no_tokens:
            problem = f"{options.label(self.number)} has no {options.by}"
            if share.count > 1:
                problem += (
                    f" for share {share.index} of {share.count}; each rank or worker needs some"
                )
            raise DataError(problem)
        tally.passes, tally.rows_before, tally.tokens_before = (
            tally.passes + 1,
            tally.rows,
            tally.tokens,
        )
        self._cursor = None if options.size is None else self._open(None)

    def take(self, rows: int) -> Fragment:
        """A copy of the next rows, so that a window does not hold those of all its sources."""
        view, tokens, tally = self.view, self._tokens, self.tally
        assert view is not None and self._cursor is not None  # noqa: PT018
        batches = [self._numbered(batch) for batch in view.select(range(rows)).batches()]
        label = f"what the mix read of {self._options.label(self.number)}"
        fragment = Fragment(batches, label, tally.rows)
        tally.rows += rows
        tally.tokens = None if tokens is None else (tally.tokens or 0) + int(tokens[:rows].sum())
        self._cursor.advance(rows)
        self.view = view.select(range(rows, len(view))) if rows < len(view) else None
        self._tokens = None if tokens is None else tokens[rows:]
        return fragment

    def _numbered(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        if (name := self._options.source_column) is None:
            return batch
        return batch.append_column(name, source_numbers(np.full(len(batch), self.number)))

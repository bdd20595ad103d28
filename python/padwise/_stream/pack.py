"""Packing a stream, one window of documents at a time."""

from collections.abc import Generator, Iterator
from dataclasses import astuple, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from padwise import _native
from padwise._data.fragment import Fragment
from padwise._data.pack import document_lengths, pack_view, packable_columns
from padwise._data.packs import PackOptions, PackReport
from padwise._data.source_view import SourceView
from padwise._data.view import CACHED_BATCH_BYTES, View
from padwise._schema.implied import ids_that_imply
from padwise._schema.names import SEQ_LENGTHS
from padwise._stream.node import Context, Node, RowQueue, Stage, Window
from padwise._stream.policy import Policy
from padwise._util import Integers
from padwise._util.messages import Warnings
from padwise._util.pickling import Picklable, Pickled
from padwise._util.threads import Prefetcher

# Best fit wastes up to one pack in each window, so a window holds many packs. If the packs are very
# long, it holds fewer of them, to bound the memory.
_PACKS_A_WINDOW = 512
_FEWEST_PACKS_A_WINDOW = 32
_TOKENS_A_WINDOW = 2**23
# The packs of "concat" do not depend on its windows, so a save takes fewer and larger ones.
_TOKENS_A_BULK_WINDOW = 2**21
#: One thread copies out the packs of about this many that tokenize.
_THREADS_A_COPIER = 8


@dataclass
class PackTally(Picklable):
    """What a pack stage has counted in one pass. `kept` is the number of tokens not dropped."""

    _pickled = Pickled("pack tally", "rows_in", "rows_out", "tokens_in", "kept")

    rows_in: int = 0
    rows_out: int = 0
    tokens_in: int = 0
    kept: int = 0


class _Plan(NamedTuple):
    """The packs of one window, before they are copied out."""

    packs: View
    first_row: int
    cursor: Any


def _copied(plan: _Plan) -> Window:
    """Copies the packs out, once, since the next stage may join this window to others."""
    copied = Fragment(list(plan.packs.batches(CACHED_BATCH_BYTES)), "the packs", plan.first_row)
    return Window(SourceView.of_fragment(copied), plan.cursor)


@dataclass(frozen=True, eq=False)
class Pack(Stage):
    _pickled = Pickled("pack stage", "options")

    options: PackOptions

    def describe(self, policy: Policy) -> str:
        options = self.options
        spelled = (
            options.length,
            options.strategy,
            options.overflow,
            options.separator,
            options.boundaries,
            options.drop_last,
            options.seed,
        )
        return f"pack{spelled}"

    def report(self, tallies: dict[Node, Any]) -> PackReport:
        tally = tallies.get(self) or PackTally()
        return PackReport.of(
            tally.rows_in, tally.rows_out, tally.tokens_in, tally.kept, self.options.length
        )

    def windows(self, context: Context, cursor: Any) -> Iterator[Window]:
        plans = self._plans(context, cursor)
        if context.bulk_threads < 2:
            return map(_copied, plans)
        threads = 1 + context.bulk_threads // _THREADS_A_COPIER
        return iter(Prefetcher(context.threads, plans, _copied, limit=2 * threads, threads=threads))

    def _plans(self, context: Context, cursor: Any) -> Generator[_Plan, None, None]:
        cursor = cursor or {"from": None, "skip": 0, "window": 0, "columns": None}
        tally = context.tallies[self] = PackTally(*cursor.get("tally", ()))
        queue = RowQueue(self.inputs[0], replace(context, by_tokens=True), cursor["from"])
        # `skip` counts the tokens of the queue's first document that are in earlier packs.
        skip, number, columns = cursor["skip"], cursor["window"], cursor["columns"]
        warnings = Warnings()
        while not queue.at_end:
            lengths, is_last = self._measure(queue, skip, context)
            view = queue.peek(len(lengths))
            if columns is None:
                columns = packable_columns(view)
            cursor = {"from": queue.cursor, "skip": skip, "window": number, "columns": columns}
            if context.is_saving:  # The report of a resumed save covers all of its rows.
                cursor["tally"] = list(astuple(tally))

            # With "concat", the tokens that fill no pack stay in the queue, and open the next
            # window.
            holds_back = self.options.strategy == "concat" and not is_last
            options = replace(
                self.options,
                seed=_native.mix([self.options.seed, number]),
                drop_last=holds_back or self.options.drop_last,
            )
            with warnings.covering():
                packed = pack_view(view, options, _with_own_masks(columns, view), skip=skip)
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
                yield _Plan(packed, first_row, cursor)
            queue.advance(rows)
            number += 1

    def _measure(self, queue: RowQueue, skip: int, context: Context) -> tuple[Integers, bool]:
        """Returns the lengths of the next window's documents, and whether it is the last window.

        A window counts as the last if the input ends before it has enough tokens.
        """
        packs = min(_PACKS_A_WINDOW, _TOKENS_A_WINDOW // self.options.length)
        if context.bulk_threads and self.options.strategy == "concat":
            packs = _TOKENS_A_BULK_WINDOW // self.options.length
        lengths, missing = [], skip + self.options.length * max(packs, _FEWEST_PACKS_A_WINDOW)
        for view in queue.ahead():
            own = document_lengths(view, self.options.separator)
            ends = np.cumsum(own)
            lengths.append(own[: np.searchsorted(ends, missing) + 1])
            missing -= int(ends[-1])
            if missing <= 0:
                break
        return np.concatenate(lengths), missing > 0


def _with_own_masks(columns: list[str], view: View) -> list[str]:
    """Returns the columns that the first window packed, but with this window's masks of targets.

    Some of a stream's files may have such a mask, and others not.
    """
    shared = [name for name in columns if name in view.fields or not ids_that_imply(name)]
    others = (name for name in view.fields if name not in (*shared, SEQ_LENGTHS))
    return shared + [name for name in others if ids_that_imply(name) in shared]


def _locate(lengths: Integers, token: int) -> tuple[int, int]:
    """Returns how many documents end by `token`, and how far into the next document it lies.

    For the lengths `[3, 4]` and the token 5, that is `(1, 2)`.
    """
    documents = int(np.searchsorted(np.cumsum(lengths), token, "right"))
    return documents, token - int(lengths[:documents].sum())

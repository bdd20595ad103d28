"""Tokenizing a stream, several pieces at once."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import pyarrow as pa

from padwise._data.fragment import Fragment
from padwise._data.source import Source
from padwise._data.source_view import SourceView
from padwise._data.tokenize import PIECE_BYTES, tokenize_piece
from padwise._data.view import View
from padwise._stream.node import Context, Node, Stage, Window
from padwise._stream.policy import Policy
from padwise._text import EngineDiffers, Task, TaskRun, thread_count
from padwise._util.pickling import Pickled
from padwise._util.threads import Prefetcher

_PIECES_AHEAD_A_THREAD = 8


class _Piece(NamedTuple):
    """The rows of a window that one thread tokenizes in one call."""

    window: Window
    positions: range


@dataclass(frozen=True, eq=False)
class Tokenize(Stage):
    """The stage that tokenizes. Each window keeps its rows and its cursor."""

    _pickled = Pickled("tokenize stage", "task", "num_threads")

    task: Task
    num_threads: int | None

    @classmethod
    def after(cls, source: Node, task: Task, num_threads: int | None) -> Self:
        """Returns a stage on top of `source`, raising now what errors it can before a pass."""
        thread_count(num_threads)
        task = replace(task, tokenizer=task.tokenizer.private_copy())
        TaskRun(task).warn_if_slow()
        return cls((source,), task, num_threads)

    def describe(self, policy: Policy) -> str:
        return f"tokenize({TaskRun(self.task).identity()})"

    def windows(self, context: Context, cursor: Any) -> Iterator[Window]:
        run, threads = TaskRun(self.task), thread_count(self.num_threads)
        differences: list[EngineDiffers] = []
        done = Prefetcher[tuple[_Piece, list[pa.RecordBatch]]](
            context.threads,
            self._pieces(context, cursor),
            lambda piece: (piece, _tokenized(piece, run, differences)),
            limit=_PIECES_AHEAD_A_THREAD * threads,
            threads=threads,
        )
        batches: list[pa.RecordBatch] = []
        # A pass that resumes has handed out rows before it was saved.
        has_passed_rows, has_given_up = cursor is not None, False
        for (window, positions), made in done:
            batches += made
            if positions.stop < len(window.view):
                continue
            if differences and not has_given_up:
                if has_passed_rows:
                    raise differences[0].too_late()
                run.warn_if_slow()
                has_given_up = True
            if has_given_up:
                pieces = window.view.pieces(PIECE_BYTES)
                batches = [batch for it in pieces for batch in tokenize_piece(window.view, run, it)]
            yield Window(_view_of(batches, window.view), window.cursor)
            batches, has_passed_rows = [], True

    def _pieces(self, context: Context, cursor: Any) -> Generator[_Piece, None, None]:
        for window in self.inputs[0].windows(context, cursor):
            for positions in window.view.pieces(PIECE_BYTES):
                yield _Piece(window, positions)


def _tokenized(
    piece: _Piece, run: TaskRun, differences: list[EngineDiffers]
) -> list[pa.RecordBatch]:
    """Returns the tokenized piece, or nothing once any piece has added to `differences`."""
    try:
        return [] if differences else tokenize_piece(piece.window.view, run, piece.positions)
    except EngineDiffers as difference:
        differences.append(difference)
        return []


def _view_of(batches: list[pa.RecordBatch], original: View) -> View:
    """Returns a view of `batches`, which are the tokenized rows of `original`.

    If those are consecutive rows of one file, errors still name them by that file and row.
    """
    if isinstance(original, SourceView) and original.order is None:
        first, *others = original.source.fragments
        if not others:
            return SourceView.of(Source([Fragment(batches, first.name, first.first_row)]))
    return SourceView.of(Source([Fragment(batches, "the tokenized rows")]))

"""Tokenizing a stream, several pieces at once."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, NamedTuple, Self

import pyarrow as pa

from padwise._data.fragment import Fragment
from padwise._data.source_view import SourceView
from padwise._data.tokenize import PIECE_BYTES, Tokenized, tokenize_piece
from padwise._data.view import View
from padwise._stream.node import BULK_BYTES, Context, Node, Stage, Window
from padwise._stream.policy import Policy
from padwise._text import ChatFindings, EngineDiffers, Task, TaskRun, engine_revision
from padwise._util.cached import cached_property
from padwise._util.messages import Warnings
from padwise._util.pickling import Pickled
from padwise._util.threads import Prefetcher, thread_count

_PIECES_AHEAD_A_THREAD, _BULK_PIECES_AHEAD_A_THREAD = 8, 3
#: A run may never reach the end of a pass, so what is amiss with chats is said after this many.
_ROWS_BEFORE_A_REPORT = 10_000


class _WindowPiece(NamedTuple):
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

    def stamp(self) -> object:
        return engine_revision()

    def windows(self, context: Context, cursor: Any) -> Iterator[Window]:
        """Yields the tokenized windows.

        If the template prints the date, the cursors hold it, so that a resumed pass keeps it.
        """
        task, infers = self.task, context.policy.infers_chats
        if task.chat and isinstance(cursor, dict) and "now" in cursor:
            task = replace(task, chat=replace(task.chat, now=datetime.fromisoformat(cursor["now"])))
            cursor = cursor["rows"]
        run = TaskRun(task, infers)
        windows = self._tokenized_windows(context, cursor, run)
        if not (task.chat and run.reads_clock and infers):
            return windows
        now = task.chat.now.isoformat()
        return (Window(window.view, {"now": now, "rows": window.cursor}) for window in windows)

    def _tokenized_windows(self, context: Context, cursor: Any, run: TaskRun) -> Iterator[Window]:
        findings = ChatFindings()
        for window, pieces in self._checked(context, cursor, run):
            for piece in pieces:
                if findings.rows < _ROWS_BEFORE_A_REPORT or not findings.counts:
                    findings.add(piece.findings)
                    if findings.rows >= _ROWS_BEFORE_A_REPORT:
                        self._report(findings, are_all_rows=True)
            batches = [batch for piece in pieces for batch in piece.batches]
            yield Window(_view_of(batches, window.view), window.cursor)
        self._report(findings, are_all_rows=cursor is None and context.share.count == 1)

    def _checked(
        self, context: Context, cursor: Any, run: TaskRun
    ) -> Iterator[tuple[Window, list[Tokenized]]]:
        """Yields each window with its tokenized pieces.

        If a sample shows that the engine differs, the tokenizer encodes again what the engine made.
        It is an error if some of that has been passed on.
        """
        threads, differences = thread_count(self.num_threads), list[EngineDiffers]()

        def attempt(piece: _WindowPiece) -> tuple[_WindowPiece, bool, Tokenized | None]:
            is_by_engine = not differences
            try:
                return piece, is_by_engine, tokenize_piece(piece.window.view, run, piece.positions)
            except EngineDiffers as difference:
                differences.append(difference)
                return piece, is_by_engine, None

        ahead = _BULK_PIECES_AHEAD_A_THREAD if context.bulk_threads else _PIECES_AHEAD_A_THREAD
        limit, held = ahead * threads, []
        # A pass that resumes has handed out rows before it was saved.
        has_passed_rows, has_given_up = cursor is not None, False
        pieces = self._pieces(context, cursor)
        for piece, is_by_engine, made in Prefetcher(
            context.threads, pieces, attempt, limit=limit, threads=threads
        ):
            held.append((piece.positions, is_by_engine, made))
            if piece.positions.stop < len(view := piece.window.view):
                continue
            if differences and not has_given_up:
                if has_passed_rows:
                    raise differences[0].too_late()
                run.warn_if_slow()
                has_given_up = True
            yield (
                piece.window,
                [
                    tokenize_piece(view, run, positions)
                    if own is None or (has_given_up and is_doubted)
                    else own
                    for positions, is_doubted, own in held
                ],
            )
            held, has_passed_rows = [], True

    def _report(self, findings: ChatFindings, are_all_rows: bool) -> None:
        with self._warnings.covering():
            findings.report(are_all_rows)

    @cached_property
    def _warnings(self) -> Warnings:
        return Warnings()

    def _pieces(self, context: Context, cursor: Any) -> Generator[_WindowPiece, None, None]:
        size = BULK_BYTES if context.bulk_threads else PIECE_BYTES
        for window in self.inputs[0].windows(context, cursor):
            for positions in window.view.pieces(size):
                yield _WindowPiece(window, positions)


def _view_of(batches: list[pa.RecordBatch], original: View) -> View:
    """Returns a view of `batches`, which are the tokenized rows of `original`.

    If those are consecutive rows of one file, errors still name them by that file and row.
    """
    if isinstance(original, SourceView) and original.order is None:
        first, *others = original.source.fragments
        if not others:
            return SourceView.of_fragment(Fragment(batches, first.name, first.first_row))
    return SourceView.of_fragment(Fragment(batches, "the tokenized rows"))

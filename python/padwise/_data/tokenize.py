"""Tokenizes a view in pieces of similar size, which threads take in turn."""

import functools
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import NamedTuple

import pyarrow as pa

from padwise._data import cache, export
from padwise._data.fragment import Fragment
from padwise._data.source_view import SourceView
from padwise._data.view import View
from padwise._text import ChatFindings, EngineDiffers, Task, TaskRun, engine_revision
from padwise._util.messages import with_progress
from padwise._util.threads import Prefetcher, ThreadGroup

#: The size of a piece, which takes the engine about ten milliseconds to tokenize.
PIECE_BYTES = 1 << 20
#: The most pieces that may wait behind a long document while the other threads keep working.
_PIECES_AHEAD = 256


def tokenize_view(
    view: View, task: Task, threads: int, cache_dir: str | None, progress: bool
) -> View:
    """Returns a view of the tokenized rows, which are kept in `cache_dir` or else in memory."""
    run = TaskRun(task)
    run.inputs(view.schema)  # This refuses unsuitable columns before any work is done.

    def batches(start: int = 0) -> Generator[pa.RecordBatch, None, None]:
        run.warn_if_slow()
        with closing(_batches(view, run, threads, start)) as made:
            yield from with_progress(made, "Tokenizing", len(view) - start, progress)

    def fragment() -> Fragment:
        if cache_dir is None:
            return Fragment(list(batches()))
        key = [cache.stamp(view), run.identity(), engine_revision()]
        entry = cache.cached(cache_dir, "tokenized", key, batches)
        # The pad id and the sides do not change the ids, so an entry may have noted other ones.
        return entry.with_metadata(run.metadata(view.schema))

    with suppress(EngineDiffers):
        return SourceView.of_fragment(fragment())
    # A sample showed that the engine differs from the user's tokenizer. The rows before that sample
    # may be wrong too, so the user's tokenizer starts again from the first row.
    return SourceView.of_fragment(fragment())


def _batches(
    view: View, run: TaskRun, threads: int, start: int
) -> Generator[pa.RecordBatch, None, None]:
    work, findings = functools.partial(tokenize_piece, view, run), ChatFindings()
    with ThreadGroup() as group:
        pieces = view.pieces(PIECE_BYTES, start)
        for made in Prefetcher(group, pieces, work, limit=_PIECES_AHEAD, threads=threads):
            findings.add(made.findings)
            yield from made.batches
    findings.report(are_all_rows=not start)


class Tokenized(NamedTuple):
    batches: list[pa.RecordBatch]
    findings: ChatFindings


def tokenize_piece(view: View, run: TaskRun, positions: range) -> Tokenized:
    """Tokenizes the rows at `positions`, and returns them together with their other columns."""
    inputs = run.inputs(view.schema)
    names = list(inputs.values())

    def encoded(read: Callable[[str], pa.Array]) -> tuple[list[pa.Array], ChatFindings]:
        texts = {kind: read(name) for kind, name in inputs.items()}
        return run.encode(inputs, texts, lambda row: view.describe_position(positions[row]))

    if not isinstance(view, SourceView) or view.packs or view.order is not None or not positions:
        made, findings = encoded(lambda name: view.array(name, positions))
        return Tokenized([run.put_in(view.take(positions), names, made)], findings)
    # The rows are in their stored order, so the other columns are sliced and not copied. Those that
    # are memory-mapped stay so.
    source, runs = view.source, export.runs_within(view.source, positions)
    made, findings = encoded(lambda name: export.gather(source, view.fields[name], runs))
    batches, done = [], 0
    for chunk, start, rows in runs:
        own = [column.slice(done, rows) for column in made]
        batches.append(run.put_in(source.chunks[chunk].slice(start, rows), names, own))
        done += rows
    return Tokenized(batches, findings)

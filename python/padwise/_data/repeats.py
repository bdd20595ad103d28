"""Finds the rows of a view that hold copies or pieces of one source row.

A mix may repeat a row, and `pack(overflow="split")` spreads one over several packs. A split into
train and test must not part those. A view knows where its rows come from. A copy of it, such as a
saved folder, does not, so it is marked as having repeats.

The blocks of "concat" are cut without regard to documents on purpose, so a document that runs over
two of them counts as one of the first.
"""

from collections.abc import Hashable, Iterator

import numpy as np

from padwise._data.source import Source
from padwise._data.source_view import SourceView
from padwise._data.view import View
from padwise._data.zipped import Zipped
from padwise._errors import DataError
from padwise._schema.notes import is_marked_as_repeating, marked_as_repeating
from padwise._util import Integers


def check_apart(train: View, test: View) -> None:
    """Raises if a source row is, or may be, in both views, which are parts of one."""
    part = _deciding_part(train)
    copies = (fragment.copied_from for fragment in part.source.fragments if fragment.copied_from)
    is_unknown = is_marked_as_repeating(train.schema) or any(map(_has_repeats, copies))
    if is_unknown or np.isin(_source_rows(test), _source_rows(train)).any():
        raise DataError(
            "these rows hold copies or pieces of the same documents, as after a mix that repeats "
            'rows, pack(overflow="split") or a map_batches that adds rows, so test rows would '
            "be trained on; call "
            "train_test_split before those steps. To split all the same, take both sides with "
            "shuffle(seed).select(...)"
        )


def marked(view: View) -> View:
    """Returns `view`, with a mark in its schema if it has repeats. Call it before a copy."""
    if is_marked_as_repeating(view.schema) or not _has_repeats(view):
        return view
    if isinstance(view, Zipped):
        return Zipped(view.parts, marked_as_repeating(view.schema))
    assert isinstance(view, SourceView)
    metadata = marked_as_repeating(view.source.schema).metadata
    fragments = [fragment.with_metadata(metadata) for fragment in view.source.fragments]
    return SourceView(Source(fragments, view.source.order), view.order, view.packs)


def _has_repeats(view: View) -> bool:
    part = _deciding_part(view)
    if part.order is None and part.packs is None:
        keys = list(_chunk_keys(part.source)) if len(part.source.fragments) > 1 else []
        return len(set(keys)) < len(keys)
    rows = _source_rows(view)
    is_used = np.zeros(rows.max(initial=0) + 1, bool)
    is_used[rows] = True
    return int(np.count_nonzero(is_used)) < len(rows)


def _deciding_part(view: View) -> SourceView:
    """Returns the part with the original columns. The others were added, as `source_column` is."""
    part = view.parts[0] if isinstance(view, Zipped) else view
    assert isinstance(part, SourceView)
    return part


def _source_rows(view: View) -> Integers:
    """Returns a number for each row or piece in `view`, which is equal for one source row."""
    part = _deciding_part(view)
    rows = part.source_rows(range(len(part)))
    if packs := part.packs:
        counts = np.diff(packs.offsets)[rows]
        pieces = np.arange(counts.sum()) + np.repeat(
            packs.offsets[rows] - (counts.cumsum() - counts), counts
        )
        if packs.options.strategy == "concat" and packs.starts is not None:
            pieces = pieces[packs.starts[pieces] == 0]
        rows = packs.rows[pieces]
    # A source that is joined twice has its chunks twice.
    starts = part.source.starts[:-1]
    first_start: dict[Hashable, int] = {}
    chunks = zip(_chunk_keys(part.source), starts.tolist(), strict=False)
    shifts = np.array([first_start.setdefault(key, start) - start for key, start in chunks])
    return rows + shifts[starts.searchsorted(rows, "right") - 1] if shifts.any() else rows


def _chunk_keys(source: Source) -> Iterator[Hashable]:
    """Yields a key for each chunk: its place in a file, or else where it lies in memory."""
    for fragment in source.fragments:
        for number, chunk in enumerate(filter(len, fragment.batches)):
            if fragment.stamp:
                yield fragment.name or fragment.stamp, number, len(chunk)
            else:
                places = (
                    (column.offset, buffer.address)
                    for column in chunk.columns
                    for buffer in column.buffers()
                    if buffer is not None
                )
                yield len(chunk), *places

"""Measures the rows' lengths in one pass over the files, and works out the cost of padding."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from padwise import _files, _native
from padwise._collate.cost import TokenCost
from padwise._data.fragment import Fragment
from padwise._data.padding import real_lengths, stored_mask
from padwise._data.source_view import SourceView
from padwise._data.targets import count_targets, holds_token_ids, target_columns
from padwise._data.view import View
from padwise._loader.batching import Batching
from padwise._schema.classify import classify
from padwise._schema.names import ATTENTION_MASK, SEQ_LENGTHS
from padwise._schema.roles import Column, named_or_main
from padwise._schema.types import list_lengths
from padwise._util import Integers

_PERCENTILES = (0, 25, 50, 75, 90, 95, 99, 100)
_BINS = 16

#: The ways of batching that are compared: each one's key in the JSON, and its printed label.
WAYS = {
    "fixed": "fixed width",
    "dynamic": "dynamic padding",
    "grouped": "length grouping",
    "packed": "packing",
}


class Survey:
    """Collects row lengths, target counts and column roles while the files are read."""

    def __init__(self, schema: pa.Schema, column: str | None) -> None:
        self.schema, self._columns = schema, classify(schema)
        roles = {found.role: found.name for found in reversed(self._columns.values())}
        # Speech data has no token column, so its labels, the transcript, are measured instead.
        column = column or (None if "tokens" in roles else roles.get("labels"))
        self.column = named_or_main(self._columns, column)
        #: The labels and masks that decide which tokens are targets.
        self._deciding = target_columns(self._columns, self.column)
        #: The columns that count as per-token only if their lengths match those of their ids.
        self._tentative = [found for found in self._columns.values() if found.needs_lengths_of_ids]
        #: The names of the tentative columns that turned out not to match their ids.
        self._misfits: set[str] = set()
        self._lengths = [np.empty(0, np.int64)]
        self.rows = 0
        #: The sum and the maximum of the rows' lengths as they are stored, with any padding.
        self.places = self.width = 0
        self._targets = self._tokens = 0
        self._has_targets = False

    def read(self, file: _files.File) -> None:
        """Adds the rows of `file` to the survey, reading only the columns that are needed."""
        ids = (self._columns[column.ids] for column in self._tentative if column.ids)
        mask = filter(None, [stored_mask(self._columns, self.column)])
        columns = (self.column, *mask, *self._deciding, *self._tentative, *ids)
        names, before = list(dict.fromkeys(column.leaf.path[0] for column in columns)), self.rows
        for part in _files.parts(file, names):
            for batch in _files.read_part(part, names):
                self.add(batch, file.name, self.rows - before)

    def add(self, batch: pa.RecordBatch, name: str, first_row: int) -> None:
        """Adds the rows of `batch`, which an error names by `name` and their number there."""
        view = SourceView.of_fragment(Fragment([batch], name, first_row))
        column = named_or_main(view.columns, self.column.name)
        stored, real = view.lengths(column.leaf), real_lengths(view, column)
        self.rows += len(batch)
        self.places += int(stored.sum())
        self.width = max(self.width, int(stored.max(initial=0)))
        self._lengths.append(real)
        self._tokens += int(real.sum())
        self._find_misfits(view)
        self._count_targets(batch, stored)

    def _find_misfits(self, view: View) -> None:
        """Records the tentative columns whose lengths in `view` differ from those of their ids."""
        for column in self._tentative:
            # A later block of a JSON file may have other types than the first block, so the columns
            # are looked up again in this view.
            own, ids = view.columns.get(column.key), view.columns.get(column.ids or ())
            if not (
                own and ids and own.needs_lengths_of_ids and _have_equal_lengths(view, own, ids)
            ):
                self._misfits.add(column.name)

    def _count_targets(self, batch: pa.RecordBatch, lengths: Integers) -> None:
        """Adds the batch's targets to the totals behind `target_share`."""
        aligned = []
        for column in self._deciding:
            own = list_lengths(batch[column.name])
            if np.array_equal(own, lengths):
                aligned.append(column)
            elif column.is_labels and holds_token_ids(batch, column):
                # Labels with other lengths than the ids are those of an encoder-decoder model. They
                # are a separate sequence, so they add to the token count.
                self._tokens += int(count_targets(batch, [column]).sum())
                aligned = [column]
                break
        if any(column.companion != ATTENTION_MASK for column in aligned):
            self._has_targets = True
            self._targets += int(count_targets(batch, aligned).sum())

    @property
    def lengths(self) -> Integers:
        return np.concatenate(self._lengths)

    @property
    def target_share(self) -> float | None:
        """The fraction of tokens that are targets, or None if no column marks the targets."""
        return self._targets / self._tokens if self._has_targets and self._tokens else None

    @property
    def columns(self) -> list[Column]:
        """The columns with their roles, corrected for the lengths that were read."""
        return list(classify(self.schema, misfits=self._misfits).values())


def _have_equal_lengths(view: View, column: Column, ids: Column) -> bool:
    return np.array_equal(view.token_counts(column), view.token_counts(ids))


@dataclass(frozen=True)
class Summary:
    """The result of `padwise inspect`. The field names are the keys of its `--json` output."""

    files: int
    #: The type of each column.
    columns: dict[str, str]
    #: The role of each column. A member of a struct is listed as "struct.member".
    roles: dict[str, str]
    #: The padded columns whose role is a guess.
    guessed: list[str]
    column: str
    rows: int
    tokens: int
    #: The fraction of what is stored that a mask marks as padding. No length counts that padding.
    stored_padding: float
    target_share: float | None
    empty_rows: int
    percentiles: dict[str, int]
    histogram: list[dict[str, int]]
    batch_size: int
    length: int
    truncated_rows: int
    #: For each key of `WAYS`, the fraction of cells that would be padding.
    padding: dict[str, float]


def summarize(files: int, survey: Survey, batch_size: int, length: int | None) -> Summary:
    lengths, found = survey.lengths, survey.columns
    guesses = (column for column in found if column.is_padded and column.basis == "guess")
    length = length or survey.width
    return Summary(
        files=files,
        columns={
            field.name: "unknown" if field.type == pa.null() else str(field.type)
            for field in survey.schema
        },
        roles={
            column.name: "boundaries" if column.name == SEQ_LENGTHS else column.role
            for column in found
        },
        guessed=[column.name for column in guesses if column.name != SEQ_LENGTHS],
        column=survey.column.name,
        rows=len(lengths),
        tokens=int(lengths.sum()),
        stored_padding=1 - int(lengths.sum()) / survey.places if survey.places else 0.0,
        target_share=survey.target_share,
        empty_rows=int((lengths == 0).sum()),
        percentiles=_percentiles(lengths) if len(lengths) else {},
        histogram=_histogram(lengths) if len(lengths) else [],
        batch_size=batch_size,
        length=length,
        truncated_rows=int((lengths > length).sum()),
        padding=_padding(np.minimum(lengths, length), batch_size, length),
    )


def _percentiles(lengths: Integers) -> dict[str, int]:
    values = np.percentile(lengths, _PERCENTILES, method="inverted_cdf")
    return {str(percent): int(value) for percent, value in zip(_PERCENTILES, values, strict=True)}


def _histogram(lengths: Integers) -> list[dict[str, int]]:
    """Returns bins of equal width that cover the lengths up to the 99th percentile.

    Rows that are too long for those bins share one extra bin, so that a few very long rows do not
    squeeze all the others together.
    """
    shortest, longest = int(lengths.min()), int(lengths.max())
    usual = int(np.percentile(lengths, 99, method="inverted_cdf"))
    width = (usual - shortest) // _BINS + 1
    counts = np.bincount(np.minimum((lengths - shortest) // width, _BINS))
    starts = [shortest + index * width for index in range(len(counts))]
    ends = [start - 1 for start in starts[1:]] + [longest]
    return [
        {"from": start, "to": end, "rows": int(count)}
        for start, end, count in zip(starts, ends, counts, strict=True)
    ]


def _padding(lengths: Integers, batch_size: int, length: int) -> dict[str, float]:
    """Returns, for each of `WAYS`, the fraction of cells that are padding in a shuffled epoch."""
    tokens = int(lengths.sum())
    if not tokens:
        return dict.fromkeys(WAYS, 0.0)

    def batched(group_by_length: bool) -> int:
        batching = Batching.checked(batch_size, None, True, 0, group_by_length, False)
        batches = batching.epoch([TokenCost(lengths)], 0)
        widths = np.maximum.reduceat(lengths[batches.order], batches.offsets[:-1])
        return int(widths @ np.diff(batches.offsets))

    *_, pack_sizes = _native.best_fit(lengths, length, "truncate", 0)
    cells = {
        "fixed": len(lengths) * length,
        "dynamic": batched(group_by_length=False),
        "grouped": batched(group_by_length=True),
        "packed": len(pack_sizes) * length,
    }
    return {way: 1 - tokens / cells[way] for way in WAYS}

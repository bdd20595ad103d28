"""What the lengths of the rows say about padding."""

from dataclasses import dataclass

import numpy as np

from padwise import _native
from padwise._cli._survey import Survey
from padwise._collate._cost import Cost
from padwise._loader._batching import Batching
from padwise._schema._columns import SEQ_LENGTHS
from padwise._util import Integers

_PERCENTILES = (0, 25, 50, 75, 90, 95, 99, 100)
_BINS = 16

WAYS = {
    "fixed": "fixed width",
    "dynamic": "dynamic padding",
    "grouped": "length grouping",
    "packed": "packing",
}


@dataclass(frozen=True)
class Summary:
    """Its fields are the keys of `padwise inspect --json`."""

    files: int
    columns: dict[str, str]
    #: By column, with the members of a struct as "struct.member".
    roles: dict[str, str]
    guessed: list[str]
    column: str
    rows: int
    tokens: int
    target_share: float | None
    empty_rows: int
    percentiles: dict[str, int]
    histogram: list[dict[str, int]]
    batch_size: int
    length: int
    truncated_rows: int
    padding: dict[str, float]


def summarize(
    files: int,
    columns: dict[str, str],
    survey: Survey,
    batch_size: int,
    length: int | None,
) -> Summary:
    lengths, found = survey.lengths, survey.columns
    guesses = (it for it in found if it.is_padded and it.basis == "guess")
    length = length or int(lengths.max(initial=0))
    return Summary(
        files=files,
        columns=columns,
        roles={it.name: "boundaries" if it.name == SEQ_LENGTHS else it.role for it in found},
        guessed=[it.name for it in guesses if it.name != SEQ_LENGTHS],
        column=survey.column.name,
        rows=len(lengths),
        tokens=int(lengths.sum()),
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
    """Even bins, but a few very long rows share the last, so that they do not hide the rest."""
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
    """The share of all cells that would be padding, over one shuffled epoch."""
    tokens = int(lengths.sum())
    if not tokens:
        return dict.fromkeys(WAYS, 0.0)

    def batched(group_by_length: bool) -> int:
        batching = Batching.checked(batch_size, None, True, 0, group_by_length, False)
        batches = batching.epoch([Cost(lengths)], 0)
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

"""Decides which rows each rank or worker reads, without any communication between them.

The shards lie end to end on a line, each as long as its size, and every share is an equal interval
of the line. So a rank opens only the files that its interval touches, however many there are. A
part that lies across two shares is read for both, and each keeps its fraction. Where the sizes are
counts of rows, the shares are cut exactly.

Rows that have not been counted are shared out by `spread.py` instead, where shares must be equal.

A share is divided again among its readers: one, or several at once for a shuffled stream.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import pyarrow as pa

from padwise import _native
from padwise._stream.node import Context, Share, Stage, Window
from padwise._stream.policy import Policy
from padwise._stream.shards import Shard, ShardPart
from padwise._util.pickling import Pickled

# Rather than split a part, either end of a share moves to the part's edge if that is nearer than
# this fraction of the share.
_SLACK = Fraction(1, 16)
# The multiples of the golden ratio, which this approximates modulo 1, spread evenly from 0 to 1.
GOLDEN = Fraction(61_803, 100_003)


@dataclass(frozen=True)
class Interval:
    start: Fraction
    stop: Fraction

    @property
    def length(self) -> Fraction:
        return self.stop - self.start

    def divide(self, sizes: Sequence[int]) -> list["Interval"]:
        """Cuts the interval into pieces in proportion to `sizes`. A size of 0 counts as 1."""
        ends = [0, *accumulate(max(size, 1) for size in sizes)]
        scale = self.length / max(ends[-1], 1)
        return [Interval(*pair) for pair in pairwise(self.start + scale * end for end in ends)]

    def overlaps(self, other: "Interval") -> bool:
        return self.start < other.stop and other.start < self.stop


@dataclass(frozen=True)
class PartSlice:
    """The fraction of a part from `start` to `stop`.

    If `is_exact`, it is a fraction of the part's rows: 0 to 1/2 is the first half of them.
    Otherwise it is a fraction of every batch: 0 to 1/2 is the first half of each batch.
    """

    part: ShardPart
    start: Fraction
    stop: Fraction
    is_exact: bool
    #: Where the slice starts and stops within all that its reader reads, from 0 to 1.
    span: tuple[float, float]

    def read(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yields the slice's batches, each after the number of its first row."""
        row, rows = 0, self.part.rows or 0
        first, end = math.floor(self.start * rows), math.floor(self.stop * rows)
        for index, batch in enumerate(self.part.read()):
            start, stop = 0, len(batch)
            if self.is_exact:
                start, stop = max(first - row, 0), min(end - row, len(batch))
            elif self.stop - self.start < 1:
                # Each batch is rounded at a different threshold, so that even batches of one row
                # are shared out evenly.
                rounding = (Fraction(1, 2) + index * GOLDEN) % 1
                start = math.floor(self.start * len(batch) + rounding)
                stop = math.floor(self.stop * len(batch) + rounding)
            if start < stop:
                yield self.part.first_row + row + start, _sliced(batch, start, stop)
            row += len(batch)
            if self.is_exact and end <= row and end < rows:
                return

    def progress(self, rows_read: int) -> float:
        """Returns how far the reader has come, from 0 to 1, after `rows_read` of these rows."""
        rows = float(self.stop - self.start) * (self.part.rows or 0)
        first, last = self.span
        return first + (last - first) * (min(rows_read / rows, 1) if rows else 0)


def _sliced(batch: pa.RecordBatch, start: int, stop: int) -> pa.RecordBatch:
    """Returns the rows of `batch` from `start` to `stop`, copied unless they are all of its rows.

    A plain slice would keep the whole batch alive, and the look-ahead would not count that memory.
    """
    sliced = batch.slice(start, stop - start)
    if len(sliced) == len(batch):
        return batch
    try:
        sliced.validate(full=True)
        columns = [pa.concat_arrays([column]) for column in sliced.columns]
    except pa.ArrowException:  # The code that reads the rows will name the corrupt one.
        return sliced
    return pa.RecordBatch.from_arrays(columns, schema=sliced.schema)


@dataclass(frozen=True)
class ShardSlice:
    """What one reader takes from one shard.

    `extent`, `share` and `reader` are the intervals of the shard, the share and the reader, all on
    the same line.
    """

    shard: Shard
    extent: Interval
    share: Interval
    reader: Interval
    seed: int | None

    def parts(self) -> list[PartSlice]:
        """Returns the slices of the shard's parts that this reader reads, in order.

        What a share has of one part goes to a single reader: the one that has its midpoint.
        """
        parts = list(self.shard.parts())
        if self.seed is not None:
            parts = [parts[at] for at in _native.permutation(len(parts), self.seed)]
        slices = []
        for part, extent in zip(parts, self.extent.divide([p.size for p in parts]), strict=True):
            start, stop = max(extent.start, self.share.start), min(extent.stop, self.share.stop)
            if start < stop and self.reader.start <= (start + stop) / 2 < self.reader.stop:
                cuts = self._cut(extent, start), self._cut(extent, stop)
                span = self._within_reader(start), self._within_reader(stop)
                slices.append(PartSlice(part, *cuts, self.shard.is_counted, span))
        return [part_slice for part_slice in slices if part_slice.start < part_slice.stop]

    def _within_reader(self, point: Fraction) -> float:
        return min(max(float((point - self.reader.start) / self.reader.length), 0.0), 1.0)

    def _cut(self, extent: Interval, point: Fraction) -> Fraction:
        """Returns `point` as a fraction of `extent`, or a nearby edge where `_SLACK` allows."""
        fraction = (point - extent.start) / extent.length
        edge = Fraction(round(fraction))
        is_near = abs(fraction - edge) * extent.length < _SLACK * self.share.length
        return edge if is_near and not self.shard.is_counted else fraction


def deal(
    shards: Sequence[Shard], share: Share, readers: int, seed: int | None
) -> list[list[ShardSlice]]:
    """Returns, for each reader of a share, the shard slices that it reads, in order.

    With a seed, the shards are shuffled, and so are the parts of each shard.
    """
    if seed is not None:
        shards = [shards[at] for at in _native.permutation(len(shards), seed)]
    sizes = [max(shard.size, 1) for shard in shards]
    line = Interval(Fraction(0), Fraction(sum(sizes)))
    own = line.divide([1] * share.count)[share.index]
    touched = [(at, extent) for at, extent in enumerate(line.divide(sizes)) if extent.overlaps(own)]
    seeds = {at: None if seed is None else _native.mix([seed, at]) for at, _ in touched}
    return [
        [
            ShardSlice(shards[at], extent, own, reader, seeds[at])
            for at, extent in touched
            if extent.overlaps(reader)
        ]
        for reader in own.divide([1] * readers)
    ]


@dataclass(frozen=True, eq=False)
class OneShare(Stage):
    """The stage of `Stream.shard`. It filters no rows, but has the sources read only one share."""

    _pickled = Pickled("shard stage", "share", "spreads")

    share: Share
    spreads: bool = True

    def _from_data(self, data: dict[str, Any]) -> None:
        # A stage that was stored without the key keeps the rows that it had.
        super()._from_data({"spreads": False, **data})

    def describe(self, policy: Policy) -> str:
        kind = ", one interval" if policy.spreads_shares and not self.spreads else ""
        return f"shard({self.share.count}, {self.share.index}{kind})"

    def windows(self, context: Context, cursor: Any) -> Iterator[Window]:
        own, within, policy = self.share, context.share, context.policy
        context = replace(
            context,
            share=Share(own.index * within.count + within.index, own.count * within.count),
            splits=(own, *(context.splits or [within])),
            by_rows=True,
            policy=policy if self.spreads else replace(policy, spreads_shares=False),
        )
        return self.inputs[0].windows(context, cursor)

    def shares_made(self) -> list[int | None]:
        return [(count or 1) * self.share.count for count in super().shares_made()]

"""Which rows each rank or worker reads, decided with no word between them.

The shards lie end to end on a line, each as long as its size, and every share is an equal interval
of the line. So a rank opens only the files that its interval touches, however many there are. A
part that lies across two shares is read for both, and each keeps its fraction. Where the sizes are
counts of rows, the shares are cut exactly.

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
from padwise._stream.inputs import Shard, ShardPart
from padwise._stream.node import Context, Share, Stage, Window
from padwise._stream.policy import Policy
from padwise._util.pickling import Pickled

# A share gives up this much of itself at either end, rather than split a part.
_SLACK = Fraction(1, 16)
_GOLDEN = Fraction(61_803, 100_003)


@dataclass(frozen=True)
class Interval:
    start: Fraction
    stop: Fraction

    @property
    def length(self) -> Fraction:
        return self.stop - self.start

    def divide(self, sizes: Sequence[int]) -> list["Interval"]:
        ends = [0, *accumulate(max(size, 1) for size in sizes)]
        scale = self.length / max(ends[-1], 1)
        return [Interval(*pair) for pair in pairwise(self.start + scale * end for end in ends)]

    def overlaps(self, other: "Interval") -> bool:
        return self.start < other.stop and other.start < self.stop


@dataclass(frozen=True)
class PartSlice:
    """The fraction from `start` to `stop` of a part: of its rows if exact, else of every batch."""

    part: ShardPart
    start: Fraction
    stop: Fraction
    is_exact: bool
    #: Where it lies among what its reader reads, from 0 to 1.
    span: tuple[float, float]

    def read(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Batches, each with the number of its first row."""
        row, rows = 0, self.part.rows or 0
        first, end = math.floor(self.start * rows), math.floor(self.stop * rows)
        for index, batch in enumerate(self.part.read()):
            start, stop = 0, len(batch)
            if self.is_exact:
                start, stop = max(first - row, 0), min(end - row, len(batch))
            elif self.stop - self.start < 1:
                # Rounding at a new place each time shares out even batches of one row evenly.
                rounding = (Fraction(1, 2) + index * _GOLDEN) % 1
                start = math.floor(self.start * len(batch) + rounding)
                stop = math.floor(self.stop * len(batch) + rounding)
            if start < stop:
                yield self.part.first_row + row + start, _sliced(batch, start, stop)
            row += len(batch)
            if self.is_exact and end <= row and end < rows:
                return

    def progress(self, rows_read: int) -> float:
        rows = float(self.stop - self.start) * (self.part.rows or 0)
        first, last = self.span
        return first + (last - first) * (min(rows_read / rows, 1) if rows else 0)


def _sliced(batch: pa.RecordBatch, start: int, stop: int) -> pa.RecordBatch:
    """A slice keeps all of its batch alive, unseen by the look-ahead. So it is copied."""
    sliced = batch.slice(start, stop - start)
    if len(sliced) == len(batch):
        return batch
    try:
        sliced.validate(full=True)
        columns = [pa.concat_arrays([column]) for column in sliced.columns]
    except pa.ArrowException:  # Whoever reads the rows will name a corrupt one.
        return sliced
    return pa.RecordBatch.from_arrays(columns, schema=sliced.schema)


@dataclass(frozen=True)
class ShardSlice:
    """What one reader takes from one shard. The three intervals are on the same line."""

    shard: Shard
    extent: Interval
    share: Interval
    reader: Interval
    seed: int | None

    def parts(self) -> list[PartSlice]:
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
        return [each for each in slices if each.start < each.stop]

    def _within_reader(self, point: Fraction) -> float:
        return min(max(float((point - self.reader.start) / self.reader.length), 0.0), 1.0)

    def _cut(self, extent: Interval, point: Fraction) -> Fraction:
        fraction = (point - extent.start) / extent.length
        edge = Fraction(round(fraction))
        is_near = abs(fraction - edge) * extent.length < _SLACK * self.share.length
        return edge if is_near and not self.shard.is_counted else fraction


def deal(
    shards: Sequence[Shard], share: Share, readers: int, seed: int | None
) -> list[list[ShardSlice]]:
    """For each reader of a share, what it reads, in order. A seed shuffles shards and parts."""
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
    """It drops no row, but has its source read only the share."""

    _pickled = Pickled("shard stage", "share")

    share: Share

    def describe(self, policy: Policy) -> str:
        return f"shard({self.share.count}, {self.share.index})"

    def windows(self, context: Context, place: Any) -> Iterator[Window]:
        own, within = self.share, context.share
        share = Share(own.index * within.count + within.index, own.count * within.count)
        return self.inputs[0].windows(replace(context, share=share, by_rows=True), place)

    def shares_made(self) -> list[int | None]:
        return [(count or 1) * self.share.count for count in super().shares_made()]

"""Which rows each rank or worker reads, decided with no word between them.

The units lie end to end on a line, each as long as its size, and every reader takes an equal
stretch of the line. So a reader opens only the files that its stretch touches, however many there
are. A part that lies across two stretches is read by both readers, and each keeps its fraction.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise

import pyarrow as pa

from padwise import _native
from padwise._stream._sources import Part, Unit

# A stretch gives up this much of itself at either end, rather than share a part.
_SLACK = Fraction(1, 16)
_GOLDEN = Fraction(61_803, 100_003)


@dataclass(frozen=True)
class Share:
    """Reader `index` of `count`."""

    index: int = 0
    count: int = 1


@dataclass(frozen=True)
class Stretch:
    start: Fraction
    stop: Fraction

    @property
    def length(self) -> Fraction:
        return self.stop - self.start

    def divide(self, sizes: Sequence[int]) -> list["Stretch"]:
        ends = [0, *accumulate(max(size, 1) for size in sizes)]
        scale = self.length / max(ends[-1], 1)
        return [Stretch(*pair) for pair in pairwise(self.start + scale * end for end in ends)]

    def overlaps(self, other: "Stretch") -> bool:
        return self.start < other.stop and other.start < self.stop


@dataclass(frozen=True)
class Portion:
    """The fraction from `start` to `stop` of every batch of a part."""

    part: Part
    start: Fraction
    stop: Fraction

    def read(self) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Batches, each with the number of its first row."""
        row = self.part.first_row
        for index, batch in enumerate(self.part.read()):
            start, stop = 0, len(batch)
            if self.stop - self.start < 1:
                # Rounding at a new place each time shares out even batches of one row evenly.
                rounding = (Fraction(1, 2) + index * _GOLDEN) % 1
                start = math.floor(self.start * len(batch) + rounding)
                stop = math.floor(self.stop * len(batch) + rounding)
            if start < stop:
                yield row + start, batch.slice(start, stop - start)
            row += len(batch)


@dataclass(frozen=True)
class Visit:
    """What one lane of one reader takes from one unit."""

    unit: Unit
    extent: Stretch
    own: Stretch
    lane: Stretch
    seed: int | None

    def portions(self) -> list[Portion]:
        parts = list(self.unit.parts())
        if self.seed is not None:
            parts = [parts[at] for at in _native.permutation(len(parts), self.seed)]
        portions = []
        for part, extent in zip(parts, self.extent.divide([p.size for p in parts]), strict=True):
            start, stop = max(extent.start, self.own.start), min(extent.stop, self.own.stop)
            if start < stop and self.lane.start <= (start + stop) / 2 < self.lane.stop:
                portions.append(Portion(part, self._cut(extent, start), self._cut(extent, stop)))
        return [portion for portion in portions if portion.start < portion.stop]

    def _cut(self, extent: Stretch, point: Fraction) -> Fraction:
        fraction = (point - extent.start) / extent.length
        edge = Fraction(round(fraction))
        return edge if abs(fraction - edge) * extent.length < _SLACK * self.own.length else fraction


def routes(units: Sequence[Unit], share: Share, lanes: int, seed: int | None) -> list[list[Visit]]:
    """For each of a reader's lanes, its visits in order. A seed shuffles units and parts."""
    if seed is not None:
        units = [units[at] for at in _native.permutation(len(units), seed)]
    sizes = [max(unit.size, 1) for unit in units]
    line = Stretch(Fraction(0), Fraction(sum(sizes)))
    own = line.divide([1] * share.count)[share.index]
    touched = [(at, extent) for at, extent in enumerate(line.divide(sizes)) if extent.overlaps(own)]
    return [
        [
            Visit(units[at], extent, own, lane, None if seed is None else _native.mix([seed, at]))
            for at, extent in touched
            if extent.overlaps(lane)
        ]
        for lane in own.divide([1] * lanes)
    ]

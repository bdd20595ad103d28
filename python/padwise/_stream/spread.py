"""Shares out rows that have not been counted, so that every share is a fair sample of all of them.

Equal bytes are not equal rows, unless they come from everywhere. There are three ways to get that:

- A file of lines is cut into thin stripes, which are dealt like cards.
- Whatever cannot be cut, such as a compressed file or a row group, is dealt among its like in size.
- Chance evens out only over much data. Where a share would have too little, several shares form a
  *team*, whose members read the same pieces and deal their rows. Small data has a single team.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, groupby

import numpy as np

from padwise import _native
from padwise._stream.node import Share
from padwise._stream.shards import Layout, Shard, ShardPart
from padwise._stream.shares import GOLDEN, Interval, PartSlice
from padwise._util import Integers

_STRIPES_A_TEAM = 512
_WHOLE = Interval(Fraction(0), Fraction(1))


@dataclass(frozen=True)
class ShardPiece:
    """The `fraction` of every batch of a shard."""

    shard: Shard
    fraction: Interval = _WHOLE
    #: Where the piece starts and stops within all that its reader reads.
    span: Interval = _WHOLE

    @property
    def size(self) -> int:
        return max(int(self.shard.size * self.fraction.length), 1)

    def parts(self) -> list[PartSlice]:
        parts, own = self.shard.parts(), self.fraction
        spans = self.span.divide([part.size for part in parts])
        return [
            PartSlice(part, own.start, own.stop, False, (float(span.start), float(span.stop)))
            for part, span in zip(parts, spans, strict=True)
        ]


@dataclass(frozen=True)
class Seat:
    """A share's place in its team, followed by the shares into which that is divided again."""

    member: Share
    within: Sequence[Share]

    def rows(self, sizes: Integers, dealt: Integers) -> Integers:
        """Returns which rows are this seat's, given their sizes, and adds all of them to `dealt`.

        `dealt` holds the rows, and below them the bytes, that each member has had so far. The rows
        are dealt by size into hands, forth in one round and back in the next. Hands with an extra
        row go to the members with the fewest rows, and heavy hands to those with the fewest bytes.
        """
        count, index = self.member.count, self.member.index
        rounds, places = np.divmod(np.arange(len(sizes)), count)
        hands = np.empty_like(places)
        hands[np.argsort(-sizes, kind="stable")] = np.where(rounds % 2, count - 1 - places, places)
        held = np.array([np.bincount(hands, weights, count) for weights in (None, sizes)], np.int64)
        is_served = np.ones(count, bool)
        is_served[np.lexsort(dealt[::-1])[: len(sizes) % count]] = False
        hand_of = np.empty(count, np.int64)
        hand_of[np.lexsort((dealt[1], is_served))] = np.lexsort(-held[::-1])
        own = np.flatnonzero(hands == hand_of[index])
        numbers = dealt[0, index] + np.arange(len(own))
        for share in self.within:
            numbers, turns = np.divmod(numbers, share.count)
            own, numbers = own[turns == share.index], numbers[turns == share.index]
        dealt += held[:, hand_of]
        return own


def spread(
    layout: Layout, splits: Sequence[Share], seed: int
) -> tuple[list[ShardPiece], Seat | None]:
    """Returns the pieces that a share reads, in stored order, and its seat if it is in a team.

    The share is `splits[0]`, or what the later splits leave of it. Those decide nothing about the
    first, so ranks may differ in their numbers of workers.
    """
    share, *within = splits
    most = max(sum(shard.size for shard in layout.shards) // layout.least, 1)
    teams = max(count for count in range(1, min(most, share.count) + 1) if share.count % count == 0)
    member, team = divmod(share.index, teams)
    pieces = _of_team(layout.shards, Share(team, teams), seed)
    if teams < share.count:
        return pieces, Seat(Share(member, share.count // teams), within)
    for inner in within:
        pieces = [piece for _, piece in _dealt(list(enumerate(pieces)), inner, seed)]
    return pieces, None


def _of_team(shards: Sequence[Shard], team: Share, seed: int) -> list[ShardPiece]:
    """Returns the stripes and the whole shards that a team reads, in stored order."""
    total = sum(shard.size for shard in shards)
    stripes: list[tuple[int, ShardPiece]] = []
    wholes: list[tuple[int, ShardPiece]] = []
    for at, shard in enumerate(shards):
        if shard.cut is None:
            wholes.append((at, ShardPiece(shard)))
        elif team.count == 1:
            wholes += [(at, ShardPiece(Shard.of(part.size, part))) for part in shard.parts()]
        else:
            rounds = -(-_STRIPES_A_TEAM * shard.size // total)
            own = _stripes(shard.size, shard.cut, rounds, team, _native.mix([seed, at]))
            stripes += [(at, ShardPiece(Shard.of(part.size, part))) for part in own]
    pieces = sorted(stripes + _dealt(wholes, team, seed), key=lambda pair: pair[0])
    return [piece for _, piece in pieces]


def _stripes(
    size: int, cut: Callable[[range], ShardPart], rounds: int, team: Share, seed: int
) -> Iterator[ShardPart]:
    """Yields one stripe out of each round of `team.count` stripes."""
    count = rounds * team.count
    for number in range(rounds):
        at = number * team.count + (team.index + _native.mix([seed, number])) % team.count
        if span := range(size * at // count, size * (at + 1) // count):
            yield cut(span)


def _dealt(
    pieces: list[tuple[int, ShardPiece]], share: Share, seed: int
) -> list[tuple[int, ShardPiece]]:
    """Returns a share of numbered pieces, in the order of their numbers.

    Small pieces may have as many rows as large ones, so each power of two is shared out by itself.
    """
    if share.count == 1:
        return pieces
    # Sizes within a few percent count as equal, so that such pieces stay in their stored order.
    by_size = sorted(pieces, key=lambda pair: (pair[1].size ** 16).bit_length())
    alike = groupby(by_size, key=lambda pair: pair[1].size.bit_length())
    taken = (pair for _, group in alike for pair in _hand(list(group), share, seed))
    return sorted(taken, key=lambda pair: pair[0])


def _hand(
    pieces: list[tuple[int, ShardPiece]], share: Share, seed: int
) -> Iterator[tuple[int, ShardPiece]]:
    """Deals pieces in rounds, one to each hand, and yields the share's.

    The hands are laid end to end and cut into equal lengths, which divides a piece at either end.
    """
    turns = [at + _native.mix([seed, at // share.count]) for at in range(len(pieces))]
    line = [pieces[at] for at in np.argsort([turn % share.count for turn in turns], kind="stable")]
    own = _WHOLE.divide([1] * share.count)[share.index]
    for (at, piece), extent in zip(line, _WHOLE.divide([p.size for _, p in line]), strict=True):
        if extent.overlaps(own):
            scale = piece.fraction.length / extent.length
            ends = max(extent.start, own.start), min(extent.stop, own.stop)
            fraction = (piece.fraction.start + (end - extent.start) * scale for end in ends)
            yield at, replace(piece, fraction=Interval(*fraction))


def among_readers(pieces: Sequence[ShardPiece], readers: int) -> list[list[ShardPiece]]:
    """Returns the pieces of each reader, which know how far into its reading they lie."""
    lists = [pieces[reader::readers] for reader in range(readers)]
    return [
        [
            replace(piece, span=span)
            for piece, span in zip(own, _WHOLE.divide([p.size for p in own]), strict=True)
        ]
        for own in lists
    ]


def ending(epoch: int) -> Fraction:
    """Returns how far into a share an epoch ends, which is 1 in the first and differs in each."""
    return 1 - epoch * GOLDEN % 1


def turned(pieces: list[ShardPiece], epoch: int) -> list[ShardPiece]:
    """Returns the pieces in their order, but starting after the one in which the epoch ends."""
    ends = [0, *accumulate(piece.size for piece in pieces)]
    first = bisect_left(ends, ending(epoch) * ends[-1])
    return pieces[first:] + pieces[:first]

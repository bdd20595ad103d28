"""Plans the rows that attention sees: blocks of documents, each with one shape."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from padwise import _native
from padwise._util import Integers
from padwise.hf._skipping._rows import Rows

#: On a CPU, what one more block costs and what gathering one place does, in pairs of a query and a
#: key for each unit of the hidden size.
_BLOCK_PAIRS, _PLACE_PAIRS = 1e6, 1e4
#: On an accelerator, the documents of packs go into blocks of about this many places.
_BUCKET_PLACES = 4096
_NARROWEST_BUCKET = 128


def takes_any_shape(device: torch.device) -> bool:
    """cuDNN plans each new shape of attention, which can take a second."""
    return device.type == "cpu"


class Block(NamedTuple):
    """Documents that attention takes in one call, each as a row that is padded on the right.

    The arrays hold indices into `Rows.places`. Padding repeats the last token of its row.
    """

    queries: Integers
    keys: Integers
    is_query: NDArray[np.bool_]
    is_key: NDArray[np.bool_]


@dataclass(frozen=True)
class Documents:
    """The documents of a batch, as paths through the flat row."""

    rows: Rows
    #: For each real token, its index in the flat row.
    nodes: Integers
    #: For each document, how many of its first tokens another document computes.
    borrowed: Integers

    @property
    def shares(self) -> bool:
        return bool(self.borrowed.any())

    @cached_property
    def is_own(self) -> NDArray[np.bool_]:
        """Whether each real token is computed for its own document."""
        first_own = np.repeat(self.rows.starts + self.borrowed, self.rows.lengths)
        return np.arange(len(self.nodes)) >= first_own

    def pairs(self) -> int:
        """Returns about how many pairs of a query and a key attention computes."""
        rows = self.rows
        if takes_any_shape(rows.device) or rows.is_packed:
            return int((rows.lengths * (rows.lengths - self.borrowed)).sum())
        return rows.is_real.size * rows.width

    def in_own_shape(self) -> list[Block]:
        """Returns one block in the shape of the batch, which gets the stock kernel."""
        rows = self.rows
        return [self._block(np.arange(len(rows.lengths)), rows.shape)]

    def in_buckets(self) -> list[Block]:
        """Returns blocks of a few fixed shapes, since an accelerator may plan each new one."""
        lengths = self.rows.lengths
        widths = np.maximum(2 ** np.ceil(np.log2(lengths)), _NARROWEST_BUCKET).astype(int)
        places = min(_BUCKET_PLACES, 2 ** int(np.log2(self.rows.is_real.size)))
        blocks = []
        for width in np.unique(widths):
            members, count = np.flatnonzero(widths == width), max(1, places // width)
            for start in range(0, len(members), count):
                blocks.append(self._block(members[start : start + count], (count, width)))
        return blocks

    def by_length(self, hidden_size: int) -> list[Block]:
        """Returns blocks of like lengths, in which only a document's own tokens are queries."""
        lengths, own = self.rows.lengths, self.rows.lengths - self.borrowed
        per_block, per_place = _BLOCK_PAIRS / hidden_size, _PLACE_PAIRS / hidden_size
        # A short borrowed start saves less than the mask costs that leaving it out would need.
        is_whole = 4 * self.borrowed < lengths
        whole, partial = np.flatnonzero(is_whole), np.flatnonzero(~is_whole & (own > 0))
        blocks = [
            self._block(members, (len(members), lengths[members].max()))
            for members in grouped(whole, lengths, per_block / per_place, 1 / per_place)
        ]
        # Each query of such a document meets about as many keys as those documents have on average.
        per_query = per_place + lengths[partial].sum() / max(len(partial), 1)
        for members in grouped(partial, own, per_block / per_query, 0):
            queries, is_query = self._spans(members, (len(members), own[members].max()), True)
            keys, is_key = self._spans(members, (len(members), lengths[members].max()), False)
            blocks.append(Block(queries, keys, is_query, is_key))
        return blocks

    def _block(self, members: Integers, shape: tuple[int, ...]) -> Block:
        tokens, is_real = self._spans(members, shape, skips_borrowed=False)
        return Block(tokens, tokens, is_real, is_real)

    def _spans(
        self, members: Integers, shape: tuple[int, ...], skips_borrowed: bool
    ) -> tuple[Integers, NDArray[np.bool_]]:
        """Returns the tokens of `members` in `shape`. Any further rows repeat those documents."""
        members = np.resize(members, shape[0])
        skipped = self.borrowed[members] * skips_borrowed
        starts, lengths = self.rows.starts[members] + skipped, self.rows.lengths[members] - skipped
        columns = np.arange(shape[1])
        tokens = starts[:, None] + np.minimum(columns, lengths[:, None] - 1)
        return tokens, columns < lengths[:, None]


def grouped(members: Integers, lengths: Integers, fixed: float, per_pair: float) -> list[Integers]:
    """Sorts `members` by their `lengths`, and cuts them into the groups that cost least."""
    order = members[np.argsort(lengths[members], kind="stable")]
    bounds = _native.group_by_length(lengths[order], fixed, per_pair)
    return np.split(order, bounds[1:-1]) if len(order) else []

"""Shuffling a stream, one buffer at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from padwise import _native
from padwise._data.project import with_columns
from padwise._schema.metadata import unasked_columns
from padwise._schema.names import SEQ_LENGTHS
from padwise._stream.map import Map
from padwise._stream.node import Context, Node, RowQueue, ShuffleOptions, Stage, Window
from padwise._stream.pack import Pack
from padwise._stream.policy import Policy
from padwise._stream.source import READERS_FOR_SHUFFLING, StreamSource, sources_of
from padwise._util.arguments import INT64_MAX
from padwise._util.pickling import Pickled

#: The default buffer holds this many rows, or fewer if they would exceed this many bytes.
DEFAULT_ROWS = 10_000
DEFAULT_BYTES = 256 << 20

# The rows of a part mix only with those of the few parts that are read at the same time. Where
# there are few parts, they count as long if the average one fills more than this many buffers.
_BUFFERS_A_PART = 4


@dataclass(frozen=True, eq=False)
class Shuffle(Stage):
    """The stage that fills a buffer with rows, and yields them in random order as one window.

    Each buffer is emptied before the next is filled. A buffer that swapped rows in and out would
    hold rows of any age, and could not be made again without reading from the start.
    """

    _pickled = Pickled("shuffle stage", "options")

    options: ShuffleOptions

    def describe(self, policy: Policy) -> str:
        max_bytes = self._max_bytes(policy)
        limit = "" if max_bytes is None else f", {max_bytes} bytes"
        return f"shuffle({self.options.seed}, {self.options.buffer_size}{limit})"

    def _max_bytes(self, policy: Policy) -> int | None:
        return self.options.max_bytes if policy.limits_shuffle_bytes else None

    def windows(self, context: Context, cursor: Any) -> Iterator[Window]:
        cursor = cursor or {"from": None, "window": 0}
        queue = RowQueue(self.inputs[0], replace(context, shuffle=self.options), cursor["from"])
        number, long_from = cursor["window"], self._rows_of_long_parts(context)
        while not queue.at_end:
            view = queue.peek(self._rows_to_buffer(queue, context.policy, long_from))
            seed = _native.mix([self.options.seed, context.epoch, context.share.index, number])
            yield Window(view.shuffled(seed), {"from": queue.cursor, "window": number})
            queue.advance(len(view))
            number += 1

    def _rows_to_buffer(self, queue: RowQueue, policy: Policy, long_from: int | None) -> int:
        """Returns how many rows the next buffer may take, within the limits on rows and bytes.

        The limit on rows does not apply if more than `long_from` rows fit within that on bytes.
        """
        most, room = self.options.buffer_size, self._max_bytes(policy)
        if room is None:
            return most
        if long_from is not None and (rows := self._fitting(queue, INT64_MAX, room)) > long_from:
            return rows
        return self._fitting(queue, most, room)

    def _fitting(self, queue: RowQueue, most: int, room: int) -> int:
        """Returns how many of the next rows fit in `room` bytes, from 1 up to `most`."""
        rows = 0
        for view in queue.ahead():
            unasked = unasked_columns(view.schema) + [SEQ_LENGTHS] * self._has_unnamed_boundaries
            counted = [name for name in view.fields if name not in unasked]
            if 0 < len(counted) < len(view.fields):
                view = with_columns(view, counted)
            ends = np.cumsum(view.row_bytes())
            fitting = int(np.searchsorted(ends, room, "right"))
            rows, room = rows + fitting, room - int(ends[-1])
            if rows >= most or fitting < len(view):
                break
        return min(max(rows, 1), most)

    @property
    def _has_unnamed_boundaries(self) -> bool:
        """Whether any `seq_lengths` came along with the columns that the user named.

        The size of a buffer, and with it the order for a seed, goes by the named columns alone.
        """
        if any(isinstance(node, Pack) for node in self.walk()):
            return False
        chosen = (source.columns for source in sources_of(self) if not source.transform)
        return any(columns is not None and SEQ_LENGTHS not in columns for columns in chosen)

    def _rows_of_long_parts(self, context: Context) -> int | None:
        """Returns above how many rows the default buffer is too small for a source's few parts.

        The result is None if no source is of that kind, or if the user chose the buffer's size. A
        source whose parts are too long even for a buffer that is limited in bytes alone is refused.
        """
        room = self.options.max_bytes
        if room is None or not context.policy.mixes_long_parts:
            return None
        limits = []
        for *stages, source in unshuffled_branches(self.inputs[0]):
            assert isinstance(source, StreamSource)
            if not (parts := source.data.few_parts(READERS_FOR_SHUFFLING, context.threads)):
                continue
            buffers = len(parts) * _BUFFERS_A_PART
            if sum(part.size for part in parts) > buffers * room * context.share.count:
                raise ValueError(
                    f"shuffle cannot mix {parts[0].file.name}, which is too large for the buffer "
                    "and cannot be read from several places at once; shuffle padwise.Dataset("
                    "source, cache_dir=...) instead, or write more files or row groups. If the "
                    "rows are stored in random order, say so with stream.shuffle(seed, "
                    f"buffer_size={DEFAULT_ROWS})"
                )
            most, rows = buffers * self.options.buffer_size, [part.rows for part in parts]
            changes_rows = source.transform or any(isinstance(s, Pack | Map) for s in stages)
            if None in rows or changes_rows:
                # The rows of a mix do not tell how long each of its sources is.
                limits += [most] * (len(sources_of(self)) == 1)
            elif sum(filter(None, rows)) > most:
                limits.append(0)
        return min(limits, default=None)


def unshuffled_branches(node: Node) -> list[tuple[Node, ...]]:
    """Returns the paths from `node` down to a source that pass through no shuffle."""
    return [
        branch
        for branch in node.branches()
        if not any(isinstance(step, Shuffle) for step in branch)
    ]

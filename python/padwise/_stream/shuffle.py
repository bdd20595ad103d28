"""Shuffling a stream, one buffer at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from padwise import _native
from padwise._data.project import with_columns
from padwise._schema.metadata import implied_columns
from padwise._schema.names import SEQ_LENGTHS
from padwise._stream.node import Context, Node, RowQueue, ShuffleOptions, Stage, Window
from padwise._stream.pack import Pack
from padwise._stream.policy import Policy
from padwise._stream.source import READERS_FOR_SHUFFLING, StreamSource, sources_of
from padwise._util.messages import warn
from padwise._util.pickling import Pickled

#: The default buffer holds this many rows, or fewer if they would exceed this many bytes.
DEFAULT_ROWS = 10_000
DEFAULT_BYTES = 256 << 20

# The rows of a part mix only with those of the few parts that are read at the same time. A source
# with few parts gets a warning if its average part exceeds both this many buffers and this many
# rows.
_BUFFERS_A_PART = 4
_ROWS_A_PART = 1000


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
        number, rows, is_checked = cursor["window"], 0, False
        while not queue.at_end:
            view = queue.peek(self._rows_to_buffer(queue, context.policy))
            rows += len(view)
            if not is_checked and rows > self._most_rows(READERS_FOR_SHUFFLING):
                # If the source did not state its length, it is only now known to be long.
                is_checked = True
                self._check_rows_read(rows)
            seed = _native.mix([self.options.seed, context.epoch, context.share.index, number])
            yield Window(view.shuffled(seed), {"from": queue.cursor, "window": number})
            queue.advance(len(view))
            number += 1

    def _rows_to_buffer(self, queue: RowQueue, policy: Policy) -> int:
        """Returns how many rows the next buffer may take, within the limits on rows and bytes."""
        most, room = self.options.buffer_size, self._max_bytes(policy)
        if room is None:
            return most
        rows = 0
        for view in queue.ahead():
            unasked = implied_columns(view.schema) + [SEQ_LENGTHS] * self._has_unnamed_boundaries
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

    def _most_rows(self, parts: int) -> int:
        """Returns the most rows that a source of `parts` parts may have without a warning."""
        return parts * max(_BUFFERS_A_PART * self.options.buffer_size, _ROWS_A_PART)

    def check_sources(self) -> None:
        """Warns before any pass if a source's files state too many rows for their few parts."""
        for source, rows in self._sources():
            if rows is not None and self._warn_if_unmixed(source, rows):
                return

    def _check_rows_read(self, rows: int) -> None:
        """Warns if a source that did not state its length has given too many rows to mix well.

        A mix is not checked, because its rows do not tell how long each of its sources is.
        """
        for source, stated in self._sources() if len(sources_of(self)) == 1 else ():
            if stated is None:
                self._warn_if_unmixed(source, rows)

    def _sources(self) -> Iterator[tuple[StreamSource, int | None]]:
        """Yields each source that no earlier shuffle covers, with the rows that its files state.

        The number is None if it is unknown, as it is after a transform or packing. It is 0 for a
        source that has enough parts, or no files.
        """
        for *stages, source in unshuffled_branches(self.inputs[0]):
            assert isinstance(source, StreamSource)
            if source.transform or any(isinstance(stage, Pack) for stage in stages):
                yield source, None
                continue
            rows = [part.rows for part in source.data.few_parts(READERS_FOR_SHUFFLING) or ()]
            yield source, None if None in rows else sum(filter(None, rows))

    def _warn_if_unmixed(self, source: StreamSource, rows: int) -> bool:
        """Warns if `source` has too few parts to mix `rows` rows, and returns whether it warned."""
        parts = len(source.data.few_parts(READERS_FOR_SHUFFLING) or ())
        if not parts or rows <= self._most_rows(parts):
            return False
        warn(
            f"shuffle cannot mix this stream: it can be read from only {parts} "
            f"place{'s' * (parts > 1)} at once, and its buffer holds "
            f"{self.options.buffer_size:,} rows, so rows that are stored in order stay in "
            "order; shuffle padwise.Dataset(source, cache_dir=...) instead, raise "
            "buffer_size, or write the data in more files or row groups"
        )
        return True


def unshuffled_branches(node: Node) -> list[tuple[Node, ...]]:
    """Returns the paths from `node` down to a source that pass through no shuffle."""
    return [
        branch
        for branch in node.branches()
        if not any(isinstance(step, Shuffle) for step in branch)
    ]

"""Serves many small reads of a remote file from a few large requests."""

import bisect
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from padwise._files.file import File
from padwise._files.route import Route

#: The most bytes that one request asks for, and so the most that a failure makes us fetch again.
LARGEST_REQUEST = 4 * 2**20
HEAD_BYTES = 4096
#: A footer ends within this many bytes of the file's end, since only its length and magic bytes
#: follow it.
_TAIL_BYTES = 16
_LARGEST_KEPT, _MOST_KEPT = 2**20, 4
_GAP_WORTH_FETCHING = 2**16


@dataclass
class _Kept:
    """The fetched bytes that the parts of a file share, since each part opens the file anew."""

    #: Small reads from the start and the end of the file, such as its header and footer.
    ends: dict[range, bytes] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)
    #: The offset at which the part after the most recently announced one starts.
    next_start: int | None = None
    #: A fetched block that reaches into that next part, as its range and its bytes.
    ahead: tuple[range, bytes] | None = None


@functools.lru_cache(maxsize=32)
def _kept(process: int, file: File, route: Route) -> _Kept:
    """Returns the shared bytes of `file`. The other arguments only serve as cache keys.

    `process` is a key because a forked child may find its parent's lock held. `route` is one
    because each search makes a new route, and may find new content under the same name.
    """
    return _Kept()


class Blocks:
    """Fetches what a reader has announced in large blocks, and anything else as it is asked for."""

    def __init__(self, file: File, fetch: Callable[[range], bytes]) -> None:
        self._file, self._fetch = file, fetch
        self._kept = _kept(os.getpid(), file, file.route)
        self._blocks: list[range] = []
        self._block = fetch

    def expect(self, ranges: Sequence[range], later: Iterable[range], readers: int = 1) -> None:
        """Announces that `ranges` will be read forwards, by `readers` readers that take turns.

        `later` holds the ranges of the next part. Their start is fetched together with `ranges`,
        but only while parts are read in order, because with shuffled parts it would be wasted.
        """
        kept, wanted, later = self._kept, _joined(ranges), _first_request(later)
        if not wanted:
            return
        ahead, kept.ahead = kept.ahead, None
        if wanted[0].start == kept.next_start:
            wanted = _joined([*wanted, *later])
        else:
            ahead = None
        next_start = kept.next_start = min((span.start for span in later), default=None)
        self._blocks = list(_cut(wanted, ahead[0].stop if ahead else 0, self._file.size))
        if ahead:
            self._blocks.insert(0, ahead[0])

        @functools.lru_cache(maxsize=2 * readers + 1)
        def block(span: range) -> bytes:
            data = ahead[1] if ahead and ahead[0] == span else self._fetch(span)
            if next_start is not None and next_start in span:
                kept.ahead = span, data
            return data

        self._block = block

    def read(self, start: int, stop: int) -> bytes:
        pieces = []
        while start < stop:
            at = bisect.bisect_right(self._blocks, start, key=lambda block: block.start) - 1
            if at < 0 or start not in (block := self._blocks[at]):
                pieces.append(self._unannounced(range(start, stop)))
                break
            pieces.append(self._block(block)[start - block.start : stop - block.start])
            start = block.stop
        return b"".join(pieces)

    def close(self) -> None:
        self._blocks, self._block = [], self._fetch

    def _unannounced(self, span: range) -> bytes:
        """Fetches a range that was not announced. Small reads at the file's ends are cached."""
        is_end = span.stop <= HEAD_BYTES or span.stop >= self._file.size - _TAIL_BYTES
        is_small = len(span) < min(_LARGEST_KEPT, self._file.size)
        if not (is_end and is_small) or len(self._kept.ends) >= _MOST_KEPT:
            return self._kept.ends.get(span) or self._fetch(span)
        with self._kept.lock:
            if span not in self._kept.ends:
                self._kept.ends[span] = self._fetch(span)
            return self._kept.ends[span]


def _joined(ranges: Iterable[range]) -> list[range]:
    """Returns the ranges in order, with those merged that overlap or lie close together.

    A long range is merged only with one that overlaps it. Ranges are read side by side, so a block
    that held both its end and the start of the next range would have left the cache by the time
    that end is read.
    """
    joined: list[range] = []
    was_long = False
    for span in sorted(filter(None, ranges), key=lambda span: span.start):
        is_long = span.stop - span.start > 2 * LARGEST_REQUEST
        gap = 0 if is_long or was_long else _GAP_WORTH_FETCHING
        if joined and span.start < joined[-1].stop + gap:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, span.stop))
        else:
            joined.append(span)
        was_long = is_long
    return joined


def _first_request(ranges: Iterable[range]) -> list[range]:
    """Returns the first ranges that together fill one request, or all if they are too short."""
    first, size = [], 0
    for span in filter(None, ranges):
        first.append(span)
        if (size := size + span.stop - span.start) >= LARGEST_REQUEST:
            break
    return first


def _cut(ranges: Iterable[range], start: int, stop: int) -> Iterator[range]:
    """Yields what `ranges` cover from `start` to `stop`, in pieces that each fit one request."""
    for span in ranges:
        end = min(span.stop, stop)
        for at in range(max(span.start, start), end, LARGEST_REQUEST):
            yield range(at, min(at + LARGEST_REQUEST, end))

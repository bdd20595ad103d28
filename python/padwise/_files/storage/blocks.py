"""Serving many small reads of a remote file from a few large requests."""

import bisect
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from padwise._files.file import File
from padwise._files.route import Route

LARGEST_REQUEST = 4 * 2**20  # also the most that a failure makes us fetch again
HEAD_BYTES = 4096
_TAIL_BYTES = 16  # A footer ends within these: only its length and a mark follow.
_LARGEST_KEPT, _MOST_KEPT = 2**20, 4
_GAP_WORTH_FETCHING = 2**16


@dataclass
class _Kept:
    """What the parts of a file have in common, though each opens it anew."""

    ends: dict[range, bytes] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)
    #: Where the part after the last one starts, and a block that reaches into it.
    next_start: int | None = None
    ahead: tuple[range, bytes] | None = None


@functools.lru_cache(maxsize=32)
def _kept(process: int, file: File, route: Route) -> _Kept:
    """A forked child may find the lock held, and a new search, with its route, a new file."""
    return _Kept()


class Blocks:
    """Fetches what a reader has announced in large blocks, and anything else as it is asked for."""

    def __init__(self, file: File, fetch: Callable[[range], bytes]) -> None:
        self._file, self._fetch = file, fetch
        self._kept = _kept(os.getpid(), file, file.route)
        self._blocks: list[range] = []
        self._block = fetch

    def expect(self, ranges: Sequence[range], later: Iterable[range], readers: int = 1) -> None:
        """`ranges` will be read, forwards, by so many readers in turns. The next part has `later`.

        That is fetched along only while parts come in order: shuffled ones would waste it.
        """
        kept, wanted, later = self._kept, _joined(ranges), _first_request(later)
        if not wanted:
            return
        ahead, kept.ahead = kept.ahead, None
        if wanted[0].start == kept.next_start:
            wanted = _joined([*wanted, *later])
        else:
            ahead = None
        next_start = kept.next_start = min((each.start for each in later), default=None)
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
        is_end = span.stop <= HEAD_BYTES or span.stop >= self._file.size - _TAIL_BYTES
        is_small = len(span) < min(_LARGEST_KEPT, self._file.size)
        if not (is_end and is_small) or len(self._kept.ends) >= _MOST_KEPT:
            return self._kept.ends.get(span) or self._fetch(span)
        with self._kept.lock:
            if span not in self._kept.ends:
                self._kept.ends[span] = self._fetch(span)
            return self._kept.ends[span]


def _joined(ranges: Iterable[range]) -> list[range]:
    """A long range stays apart: a block with the start of the next would be gone by its end."""
    joined: list[range] = []
    was_long = False
    for each in sorted(filter(None, ranges), key=lambda each: each.start):
        is_long = each.stop - each.start > 2 * LARGEST_REQUEST
        gap = 0 if is_long or was_long else _GAP_WORTH_FETCHING
        if joined and each.start < joined[-1].stop + gap:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, each.stop))
        else:
            joined.append(each)
        was_long = is_long
    return joined


def _first_request(ranges: Iterable[range]) -> list[range]:
    first, size = [], 0
    for each in filter(None, ranges):
        first.append(each)
        if (size := size + each.stop - each.start) >= LARGEST_REQUEST:
            break
    return first


def _cut(ranges: Iterable[range], start: int, stop: int) -> Iterator[range]:
    """What lies between `start` and `stop`, in pieces of one request."""
    for each in ranges:
        end = min(each.stop, stop)
        for at in range(max(each.start, start), end, LARGEST_REQUEST):
            yield range(at, min(at + LARGEST_REQUEST, end))

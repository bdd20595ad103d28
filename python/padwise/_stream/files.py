"""A stream's files as shards, which are cut as finely as their formats allow."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import pyarrow as pa

from padwise import _files
from padwise._data import cache
from padwise._data.checksums import checksum
from padwise._stream.policy import Policy
from padwise._stream.shards import Layout, Request, Shard, Sharded, ShardPart, row_bytes
from padwise._util import Integers
from padwise._util.pickling import Pickled
from padwise._util.threads import Prefetcher, ThreadGroup

T = TypeVar("T")

_SAMPLE_BYTES = 4096
_FILES_OPENED_AT_ONCE = 16

# A rank reads at least this much of its files, or else all of them.
_LEAST_BYTES = 32 << 20
# Of files that can neither be cut nor state their rows, a rank reads at least this much, or all.
_LEAST_OPAQUE_BYTES = 128 << 20
# The number of rows in B bytes varies by the fraction sqrt(variance / mean / B) of itself, going by
# the rows' sizes. With B at this multiple of variance / mean, that is about half a percent.
_BYTES_A_DISPERSION = 1 << 15
_PLACES_SAMPLED = 16
_BYTES_A_PLACE = 1 << 18
# A file is opened to see where it can be cut if it is at least one in this many of all bytes.
_MOST_FILES_CUT = 2048
_FORMATS_OF_LINES = ("json lines", "text")


@dataclass(frozen=True)
class ShardedFiles(Sharded):
    _pickled = Pickled("streamed files", "files", "columns")

    files: list[_files.File]
    columns: Sequence[str] | None

    def shards(self, request: Request) -> list[Shard]:
        cancelled = request.threads.cancelled
        counts = self._row_counts(request.threads) if request.by_rows else None
        is_counted = counts is not None
        return [
            Shard(size, functools.partial(self._parts, file, is_counted, cancelled), is_counted)
            for file, size in zip(
                self.files, counts or [f.whole_size for f in self.files], strict=True
            )
        ]

    def _once(self, name: str, compute: Callable[[], T]) -> T:
        """Caches a result under `name`, so that the files are not asked again in every pass."""
        if name not in vars(self):
            vars(self)[name] = compute()
        result: T = vars(self)[name]
        return result

    def _row_counts(self, threads: ThreadGroup) -> list[int] | None:
        """Returns the number of rows in each file, or None unless every file states it."""

        def count(file: _files.File) -> int | None:
            if file.rows is not None:
                return file.rows
            rows = [part.rows for part in self._listed(file, True, threads.cancelled)]
            return None if None in rows else sum(filter(None, rows))

        def count_all() -> list[int] | None:
            if (first := count(self.files[0])) is None:
                return None
            counts = [first, *_map_files(count, self.files[1:], threads)]
            known = [rows for rows in counts if rows is not None]
            return known if len(known) == len(counts) else None

        return self._once("_counts", count_all)

    def _listed(
        self, file: _files.File, count_rows: bool, cancelled: threading.Event
    ) -> list[_files.Part]:
        list_parts = _files.counted_parts if count_rows else _files.parts
        return list_parts(file, self.columns, cancelled=cancelled)

    def _parts(
        self, file: _files.File, is_counted: bool, cancelled: threading.Event
    ) -> list[ShardPart]:
        listed = self._listed(file, is_counted, cancelled)
        return [self._part(part, f"part {at}", cancelled) for at, part in enumerate(listed)]

    def _part(self, part: _files.Part, label: str, cancelled: threading.Event) -> ShardPart:
        return ShardPart(
            part.file.name if part.first_row is not None else f"{label} of {part.file.name}",
            part.first_row or 0,
            part.size if part.rows is None else part.rows,
            functools.partial(self._read, part, cancelled),
            part.rows,
        )

    def _cut(self, like: _files.Part, cancelled: threading.Event, span: range) -> ShardPart:
        part = replace(like, size=len(span), first_row=None if span.start else 0, span=span)
        return self._part(part, f"the lines from byte {span.start}", cancelled)

    def layout(self, threads: ThreadGroup, by_rows: bool) -> Layout:
        cancelled, shards = threads.cancelled, []
        counts = self._row_counts(threads) if by_rows else None
        stored = [file.whole_size for file in self.files]
        large = self._parts_of_large_files(threads)
        for file, size, listed in zip(self.files, counts or stored, large, strict=True):
            parts = functools.partial(self._parts, file, False, cancelled)
            if len(listed) < 2:
                shards.append(Shard(size, parts))
            elif listed[0].format in _FORMATS_OF_LINES:
                cut = functools.partial(self._cut, listed[0], cancelled)
                shards.append(Shard(file.size, parts, cut=cut))
            else:
                for at, part in enumerate(listed):
                    own = self._part(part, f"part {at}", cancelled)
                    shards.append(Shard.of(own.size if counts else part.size, own))
        if counts:
            return Layout(shards, 1 + _LEAST_BYTES * sum(counts) // max(sum(stored), 1))
        least = self._once("_least", lambda: _least_bytes(shards))
        unknown = sum(
            size for size, listed in zip(stored, large, strict=True) if _is_opaque(listed)
        )
        return Layout(shards, max(least, min(unknown, _LEAST_OPAQUE_BYTES)))

    def _parts_of_large_files(self, threads: ThreadGroup) -> list[list[_files.Part]]:
        """Returns each file's parts, or none if it is a very small fraction of all bytes."""
        total = sum(file.whole_size for file in self.files)

        def parts(file: _files.File) -> list[_files.Part]:
            is_large = file.whole_size * _MOST_FILES_CUT >= total
            return self._listed(file, True, threads.cancelled) if is_large else []

        return self._once("_large_parts", lambda: _map_files(parts, self.files, threads))

    def few_parts(self, enough: int, threads: ThreadGroup) -> Sequence[_files.Part] | None:
        def find() -> list[_files.Part] | None:
            parts: list[_files.Part] = []
            for file in self.files:
                parts += self._listed(file, True, threads.cancelled)
                if len(parts) >= enough:
                    return None
            return parts or None

        return self._once("_few_parts", find) if len(self.files) < enough else None

    def _read(self, part: _files.Part, cancelled: threading.Event) -> Iterator[pa.RecordBatch]:
        return _files.read_part(part, self.columns, cancelled=cancelled, copies=True)

    @property
    def has_cheap_stamp(self) -> bool:  # type: ignore[override]
        return all(file.is_local for file in self.files)

    def stamp(self) -> object:
        return [cache.file_stamp(file, may_read=False) for file in self.files]

    def identity(self, policy: Policy) -> str:
        listing = ascii([(os.path.basename(f.name.partition("?")[0]), f.size) for f in self.files])
        # Files of packed rows can agree in every name and size, so some content is compared too.
        samples = b"".join(_sample(f) for f in (self.files[0], self.files[-1]) if f.is_local)
        # A file that can only be read whole is divided into different parts, so the same cursor
        # would point at other rows.
        whole = "" if all(f.seekable for f in self.files) else " without range requests"
        # These two settings only allow a file that is in doubt, and change none of its rows.
        given = self.files[0].options.given().items()
        options = dict(pair for pair in given if pair not in (("skip_rows", 0), ("quoting", True)))
        return (
            f"{len(self.files)} files{whole}{options or ''}, {checksum(listing.encode() + samples)}"
        )


def _map_files(
    function: Callable[[_files.File], T], files: Sequence[_files.File], threads: ThreadGroup
) -> list[T]:
    """Returns `function` of each file, with several files open at once."""
    most = min(_FILES_OPENED_AT_ONCE, max(len(files), 1))
    items = (file for file in files)
    return list(Prefetcher(threads, items, function, limit=4 * most, threads=most))


def _is_opaque(parts: Sequence[_files.Part]) -> bool:
    """Returns whether nothing tells how many rows a file of these parts has, nor can it be cut."""
    return len(parts) < 2 and all(part.rows is None for part in parts)


def _least_bytes(shards: Sequence[Shard]) -> int:
    """Returns how many bytes hold a steady number of rows, going by a sample of files of lines."""
    lines = [(shard.size, shard.cut) for shard in shards if shard.cut]
    ends = np.cumsum([0, *(size for size, _ in lines)])
    if ends[-1] < 2 * _LEAST_BYTES:
        return _LEAST_BYTES
    sampled: list[Integers] = []
    for place in range(_PLACES_SAMPLED):
        point = int(ends[-1]) * place // _PLACES_SAMPLED
        at = int(np.searchsorted(ends, point, "right")) - 1
        (size, cut), start = lines[at], point - int(ends[at])
        sampled += map(row_bytes, cut(range(start, min(start + _BYTES_A_PLACE, size))).read())
    # Stripes even out the differences between places, so only those within a place count. A lone
    # row shows no variance, and is taken to vary by its own size.
    squares = sum(
        len(sizes) * (sizes.var() if len(sizes) > 1 else float(sizes[0]) ** 2) for sizes in sampled
    )
    dispersion = squares / max(sum(int(sizes.sum()) for sizes in sampled), 1)
    return max(_LEAST_BYTES, int(dispersion * _BYTES_A_DISPERSION))


def _sample(file: _files.File) -> bytes:
    """Returns a few bytes from the middle of a local file."""
    with open(file.name, "rb") as handle:
        handle.seek(max(0, file.size - _SAMPLE_BYTES) // 2)
        return handle.read(_SAMPLE_BYTES)

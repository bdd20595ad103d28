"""`cache_dir`: results that are written once, under a digest of what they were made from."""

import hashlib
import json
import os
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from padwise import _files, _save
from padwise._data.fragment import Fragment, Origin
from padwise._data.ipc import serialize
from padwise._data.source_view import SourceView
from padwise._data.view import View
from padwise._data.zipped import Zipped
from padwise._errors import DataError
from padwise._schema.unify import with_same_columns
from padwise._util.pickling import Pickled

#: Raise it when the same input would give other rows, so that old entries are no longer used.
VERSION = 1
_ROWS_HASHED_AT_ONCE = 4096

Make = Callable[[], Generator[pa.RecordBatch, None, None]]


def folder(cache_dir: str | os.PathLike[str] | None) -> str | None:
    if cache_dir is None:
        return None
    name = os.fsdecode(cache_dir)
    if not name or _files.is_url(name):
        shown = _files.without_secrets(name)
        raise ValueError(f"cache_dir must name a local folder, not {shown!r}")
    return os.path.realpath(os.path.expanduser(name))


def cached(cache_dir: str, kind: str, key: object, make: Make, name: str | None = None) -> Fragment:
    """What `make` yields, mapped. Of the processes that ask at once, one makes it."""
    digest = hashlib.sha256(json.dumps([VERSION, key]).encode()).hexdigest()[:32]
    # The underscore keeps a cache that lies within its source's folder from being read as data.
    entry = Path(cache_dir, f"_{kind}-{digest}")
    if not entry.exists():
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{entry}.lock"):
            if not entry.exists():
                _save.save_as_they_are(make, entry)
    try:
        origin = CacheOrigin(_files.find([entry]))
        return Fragment(origin.read(), name, origin=origin, stamp=digest)
    except DataError as error:
        raise DataError(f"the cache is damaged; delete {entry} to make it again: {error}") from None


@dataclass(frozen=True)
class CacheOrigin(Origin):
    _pickled = Pickled("cache origin", "shards")

    shards: Sequence[_files.File]

    def read(self) -> Sequence[pa.RecordBatch]:
        batches = [batch for shard in self.shards for batch in _files.read(shard, None)]
        return with_same_columns(batches)


def decoded(file: _files.File, columns: Sequence[str] | None, cache_dir: str) -> Fragment:
    def batches() -> Generator[pa.RecordBatch, None, None]:
        is_empty = True
        for batch in _files.read_part(_files.Part.whole(file), columns):
            is_empty = False
            yield batch
        if is_empty:  # it may still have a schema
            yield from _files.read(file, columns)

    key = [_files.stamp(file), columns]
    return cached(cache_dir, "decoded", key, batches, file.name)


def stamp(view: View) -> str:
    """A digest of the rows. Those from files are known by the files, and the others are read."""
    digest = hashlib.sha256(json.dumps(view.schema.names).encode())
    if isinstance(view, Zipped):
        digest.update("".join(map(stamp, view.parts)).encode())
        return digest.hexdigest()
    assert isinstance(view, SourceView)
    if packs := view.packs:
        digest.update(repr((packs.options, packs.separators)).encode())
        for array in (packs.offsets, packs.rows, packs.sizes):
            digest.update(array.tobytes())
    for fragment in view.source.fragments:
        if fragment.stamp is not None:
            digest.update(fragment.stamp.encode())
            continue
        for batch in fragment.batches:
            for start in range(0, max(len(batch), 1), _ROWS_HASHED_AT_ONCE):
                digest.update(serialize(batch.slice(start, _ROWS_HASHED_AT_ONCE)))
    digest.update(b"in turn" if view.order is None else view.order.tobytes())
    return digest.hexdigest()

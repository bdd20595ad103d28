"""The cache in `cache_dir`. Each result is written once, and named by a hash of its inputs."""

import hashlib
import json
import os
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from padwise import _files, _save
from padwise._data.fragment import Fragment, Origin
from padwise._data.ipc import serialize
from padwise._data.source_view import SourceView
from padwise._data.view import CACHED_BATCH_BYTES, View
from padwise._data.zipped import Zipped
from padwise._errors import DataError
from padwise._schema.choosing import with_boundaries
from padwise._schema.metadata import index_names
from padwise._schema.names import INPUT_IDS, SEQ_LENGTHS
from padwise._schema.notes import with_notes
from padwise._schema.unify import with_same_columns
from padwise._util.pickling import Pickled

#: The cache version. Raise it when the same input would give different rows, so that old entries
#: are no longer used.
VERSION = 1
_ROWS_HASHED_AT_ONCE = 4096

#: Yields the rows from the one with this number on.
Make = Callable[[int], Generator[pa.RecordBatch, None, None]]


def folder(cache_dir: str | os.PathLike[str] | None) -> str | None:
    """Checks that `cache_dir` is a local path, and returns it as an absolute one."""
    if cache_dir is None:
        return None
    name = os.fsdecode(cache_dir)
    if not name or _files.is_url(name):
        shown = _files.without_secrets(name)
        raise ValueError(f"cache_dir must name a local folder, not {shown!r}")
    return os.path.realpath(os.path.expanduser(name))


def cached(cache_dir: str, kind: str, key: object, make: Make, name: str | None = None) -> Fragment:
    """Returns the batches that `make` yields, memory-mapped from the cache entry for `key`.

    `make` is called only if the entry does not exist. If several processes ask at once, one of them
    writes the entry and the others wait for it. After a kill, it goes on from its last shard.
    """
    digest = hashlib.sha256(json.dumps([VERSION, key]).encode()).hexdigest()[:32]
    # The underscore keeps a cache that lies within its source's folder from being read as data.
    entry = Path(cache_dir, f"_{kind}-{digest}")
    if not entry.exists():
        entry.parent.mkdir(parents=True, exist_ok=True)
        _write_once(entry, make)
    try:
        origin = CacheOrigin([replace(shard, keeps_index=False) for shard in _files.find([entry])])
        return Fragment(origin.read(), name, origin=origin, stamp=digest)
    except DataError as error:
        raise DataError(f"the cache is damaged; delete {entry} to make it again: {error}") from None


def _write_once(entry: Path, make: Make) -> None:
    """Writes `entry`, unless another process does.

    The lock only saves work. Where it fails, or holds only within one machine, several processes
    write the entry, and the first to finish keeps its copy.
    """
    rows = _save.Savable(lambda start: _save.counted_from(start, make(start.offset)))
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(f"{entry}.lock"))
        try:
            if not entry.exists():
                _save.save_as_they_are(rows, entry)
        except OSError:
            if not entry.exists():
                raise


@dataclass(frozen=True)
class CacheOrigin(Origin):
    """The files of a cache entry, from which an unpickled fragment reads its batches."""

    _pickled = Pickled("cache origin", "shards")

    shards: Sequence[_files.File]

    def read(self) -> Sequence[pa.RecordBatch]:
        batches = [batch for shard in self.shards for batch in _files.read(shard, None)]
        return with_same_columns(batches)


def decoded(file: _files.File, columns: Sequence[str] | None, cache_dir: str) -> Fragment:
    """Decodes `file` into the cache unless it is there already, and returns the mapped rows."""

    def batches(skip: int) -> Generator[pa.RecordBatch, None, None]:
        is_empty = True
        # The types of a block may depend on those before it, so the rows to skip are decoded too.
        for batch in _files.read_part(_files.Part.whole(file), columns):
            is_empty = False
            if skip < len(batch):
                yield batch.slice(skip)
            skip = max(skip - len(batch), 0)
        if is_empty:  # A file without rows may still have a schema.
            yield from _files.read(file, columns)

    # An entry must not stand in for one that also holds the boundaries of packs.
    names = columns and with_boundaries([INPUT_IDS, SEQ_LENGTHS], columns)
    key = [file_stamp(file), names]
    fragment = cached(cache_dir, "decoded", key, batches, file.name)
    if columns is None and fragment.batches and index_names(fragment.batches[0].schema):
        # An entry that still describes a named pandas index was written without that column.
        fragment = cached(cache_dir, "decoded", [*key, "index"], batches, file.name)
    notes = _files.notes_of(file)
    if not (notes and fragment.batches):
        return fragment
    return fragment.with_metadata(with_notes(fragment.batches[0].schema, notes).metadata)


def file_stamp(file: _files.File, may_read: bool = True) -> str:
    """Returns a string that identifies a file's content, and how rows are made of it."""
    reading = [*file.partition, *(astuple(file.layout) if file.layout else ())]
    return _files.stamp(file, may_read) + (json.dumps(reading) if reading else "")


def savable(view: View) -> _save.Savable:
    """Returns `view` as `save` takes it."""

    def read(start: _save.RowAddress) -> Generator[_save.Portion, None, None]:
        for positions in view.pieces(CACHED_BATCH_BYTES, start.offset):
            yield _save.Portion(view.take(positions), _save.RowAddress(None, positions.start))

    return _save.Savable(read, lambda: stamp(view), schema=view.schema, rows=len(view))


def stamp(view: View) -> str:
    """Returns a hash that identifies the rows of `view`, for use in a cache key.

    A fragment that has a stamp, such as one from a local file, is identified by that stamp. The
    rows of any other fragment are read and hashed.
    """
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

"""Writes record batches to a folder, as shards and the files that list those shards."""

import logging
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from padwise import _files
from padwise._errors import escaped
from padwise._files import manifest
from padwise._save import megatron
from padwise._save.journal import Journal
from padwise._save.rows import Portion, Portions, RowAddress, Savable
from padwise._save.shards import ShardWriter, Written, even_counts, write_shards
from padwise._save.staging import Stage, prepare, staged
from padwise._save.storable import require_storable, storable_schema
from padwise._schema.notes import is_same_schema
from padwise._schema.unify import CommonSchema, conform
from padwise._util import arguments
from padwise._util.messages import Warnings, progress_bar, warn

#: The size of a cache entry's shards, and so the most work that a kill can lose there.
_CACHE_SHARD_BYTES = 500_000_000


@dataclass(frozen=True)
class SaveOptions:
    """The arguments of `save`. Making this object checks them."""

    format: str = "arrow"
    max_shard_size: int | str = "500MB"
    num_shards: int | None = None
    overwrite: bool = False
    progress: bool = True
    resume: bool = False

    def __post_init__(self) -> None:
        arguments.choice("format", self.format, ("arrow", "parquet", "megatron"))
        arguments.optional_integer("num_shards", self.num_shards, minimum=1)
        for name in ("overwrite", "progress", "resume"):
            arguments.flag(name, getattr(self, name))
        if self.format == "megatron" and self.num_shards not in (None, 1):
            raise ValueError("Megatron's format has one pair of files; leave num_shards out")
        self.limit(None)

    @property
    def shard_format(self) -> str:
        """Megatron's files are made from Arrow shards, since the rows must be counted first."""
        return "arrow" if self.format == "megatron" else self.format

    def limit(self, rows: int | None) -> int | list[int]:
        """Returns the most bytes in a shard or, for `num_shards`, the rows of each shard."""
        if self.num_shards is None or rows is None or self.format == "megatron":
            return arguments.parse_size(self.max_shard_size, "max_shard_size")
        return even_counts(rows, self.num_shards)


class Saved(NamedTuple):
    rows: int
    #: The number of ids in the column `input_ids`.
    tokens: int


def save(
    source: Savable, path: str | os.PathLike[str], options: SaveOptions, label: str = "Saving"
) -> Saved:
    """Saves the rows. `label` is that of the progress bar.

    The shards are written a second time if the types widen along the way, or if `num_shards` is
    given and the rows are not counted in advance.
    """
    format, limit = options.shard_format, options.limit(source.rows)
    is_megatron = options.format == "megatron"
    with staged(path, options.overwrite, options.resume) as stage:
        known = None if is_megatron else source.schema
        common = CommonSchema(None if known is None else storable_schema(known, format))
        with (
            _opened(stage, source, [options.format, limit], options.resume) as start,
            progress_bar(label, source.rows, options.progress, start.rows) as advance,
        ):
            for shard in start.shards:
                common.add("the rows saved before", shard.schema)
            stored = _storing(common, options.format, start.rows, advance)
            shards = start.write(stage, format, limit, stored)

        saved = Saved(sum(shard.rows for shard in shards), sum(shard.tokens for shard in shards))
        read = _read_back(shards, format, deletes=not options.resume)
        batches = (conform(batch, common.schema) for batch in read)
        if is_megatron:
            pair = megatron.write_pair(batches, stage.new, common.schema, saved.rows)
            (stage.new / manifest.MANIFEST).write_text(manifest.manifest_text("megatron", pair))
            return saved
        has_widened = not all(is_same_schema(shard.schema, common.schema) for shard in shards)
        if has_widened or options.limit(saved.rows) != limit:
            portions = (Portion(batch, RowAddress()) for batch in batches)
            shards = write_shards(
                portions, stage.shards, "second", format, options.limit(saved.rows)
            )
        _list_shards(stage, shards, format, common.schema)
        return saved


def prepare_new(path: str | os.PathLike[str], schema: pa.Schema) -> Path:
    """Returns the resolved path, or raises now what a later save would raise after long work.

    This is for callers that have no `overwrite` option, so its error does not suggest one.
    """
    storable_schema(schema, "arrow")
    destination = prepare(path, overwrite=True)
    if destination.exists() and any(destination.iterdir()):
        raise FileExistsError(
            f"{escaped(destination)} holds a dataset; remove it, or choose another path"
        )
    return destination


def save_as_they_are(source: Savable, path: Path) -> None:
    """Saves the rows without changing any type, in a folder that only padwise will read.

    The shards may have different schemas. The save always resumes.
    """
    first_schema: pa.Schema | None = None

    def unchanged(batch: pa.RecordBatch) -> pa.RecordBatch:
        nonlocal first_schema
        if first_schema is None:
            first_schema = batch.schema
        return batch

    with staged(path, overwrite=False, keeps_shards=True) as stage:
        with _opened(stage, source, "as they are", resume=True) as start:
            shards = start.write(stage, "arrow", _CACHE_SHARD_BYTES, unchanged)
        _list_shards(stage, shards, "arrow", first_schema)


class _Start(NamedTuple):
    """The shards that a save has taken over from an earlier one, and the rows that follow them."""

    shards: list[Written]
    rest: Portions
    journal: Journal | None

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    def write(
        self,
        stage: Stage,
        format: str,
        limit: int | list[int],
        convert: Callable[[pa.RecordBatch], pa.RecordBatch],
    ) -> list[Written]:
        """Writes the rest, and returns all the shards."""
        record = None if self.journal is None else self.journal.record
        return write_shards(
            self.rest, stage.shards, "first", format, limit, self.shards, convert, record
        )


@contextmanager
def _opened(stage: Stage, source: Savable, settings: object, resume: bool) -> Iterator[_Start]:
    """Opens `source` at its first row or, with `resume`, after the shards of an unfinished save."""
    journal, resumed = None, None
    if resume or source.has_cheap_key:
        journal = Journal(stage.shards, [source.key(), settings])
    if journal and resume and (unfinished := stage.unfinished_others()):
        resumed = journal.resume(unfinished, source)
        if resumed is None:
            warn(
                f"an unfinished save to {stage.destination} had other data, options or another "
                "release of padwise, so this one starts afresh"
            )
        else:
            logging.getLogger("padwise").info("going on after %d shards", len(resumed[0]))
    stage.clear_others()
    shards, rest = resumed or ([], source.read(RowAddress()))
    # A stream's threads must not outlive a failed save.
    with closing(rest):
        yield _Start(shards, rest, journal)


def _storing(
    common: CommonSchema, format: str, rows: int, advance: Callable[[int], object]
) -> Callable[[pa.RecordBatch], pa.RecordBatch]:
    """Returns a function that converts each batch to a storable schema that fits all before it."""
    warnings = Warnings()

    def stored(batch: pa.RecordBatch) -> pa.RecordBatch:
        nonlocal rows
        if format == "megatron":
            batch = megatron.main_ids(batch, rows, warnings)
        if common.schema is None or not is_same_schema(batch.schema, common.schema):
            common.add(f"row {rows}", storable_schema(batch.schema, format))
        batch = conform(batch, common.schema)
        require_storable(batch, format)
        rows += len(batch)
        advance(len(batch))
        return batch

    return stored


def _read_back(shards: Iterable[Written], format: str, deletes: bool) -> Iterator[pa.RecordBatch]:
    """Yields the shards' batches. With `deletes`, the disk never holds two copies of all rows."""
    for shard in shards:
        if format == "arrow":
            # The file is not memory-mapped, since Windows would then refuse to delete it.
            with pa.OSFile(str(shard.path)) as stored:
                yield from pa.ipc.open_stream(stored)
        else:
            (file,) = _files.find([shard.path])
            part = _files.Part(file, file.size, shard.rows)
            yield from _files.read_part(part, shard.schema.names)
        if deletes:
            shard.path.unlink()


def _list_shards(
    stage: Stage, written: list[Written], format: str, schema: pa.Schema | None
) -> None:
    """Gives the shards their final names and writes the manifest.

    For Arrow, this also writes the two files that `datasets.load_from_disk` needs.
    """
    if not written:
        # With no rows, one empty shard is written so that the schema is kept.
        written = [ShardWriter(stage.shards / "empty", schema or pa.schema([]), format).finish()]
    shards, folder = [], stage.new
    for index, shard in enumerate(written):
        path = folder / manifest.shard_name(index, len(written), format)
        try:
            # The shard keeps its first name too, under which a later save would look for it.
            os.link(shard.path, path)
        except OSError:
            shard.path.rename(path)
        shards.append(
            manifest.SavedShard(path.name, shard.rows, path.stat().st_size, shard.checksum)
        )
    (folder / manifest.MANIFEST).write_text(manifest.manifest_text(format, shards))
    if format == "arrow":
        # `datasets` keys its caches on the fingerprint, and takes the features from the shards.
        (folder / manifest.STATE).write_text(manifest.state_text(shards, uuid.uuid4().hex[:16]))
        (folder / manifest.INFO).write_text("{}\n")

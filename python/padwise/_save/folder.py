"""Writes record batches to a folder, as shards and the files that list those shards."""

import os
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path

import pyarrow as pa

from padwise import _files
from padwise._errors import escaped
from padwise._files import manifest
from padwise._save.shards import ShardWriter, Written, even_counts, write_shards
from padwise._save.staging import prepare, staged
from padwise._save.storable import require_storable, storable_schema
from padwise._schema.notes import is_same_schema
from padwise._schema.unify import CommonSchema, conform
from padwise._util import arguments
from padwise._util.arguments import parse_size
from padwise._util.messages import with_progress

_LARGEST_SHARD = 2**32


def save(
    open_batches: Callable[[], Iterable[pa.RecordBatch]],
    path: str | os.PathLike[str],
    *,
    schema: pa.Schema | None,
    rows: int | None,
    format: str,
    max_shard_size: int | str,
    num_shards: int | None,
    overwrite: bool,
    progress: bool,
) -> None:
    """Saves the batches. `open_batches` is called once, after every argument has been checked.

    `schema` and `rows` are None if they are not known in advance. The shards are written a second
    time if the types widen along the way, or if `num_shards` is given and `rows` is not known.
    """
    arguments.choice("format", format, ("arrow", "parquet"))
    max_bytes = parse_size(max_shard_size, "max_shard_size")
    num_shards = arguments.optional_integer("num_shards", num_shards, minimum=1)
    arguments.flag("overwrite", overwrite)
    arguments.flag("progress", progress)

    def limit(rows: int | None) -> int | list[int]:
        return max_bytes if num_shards is None or rows is None else even_counts(rows, num_shards)

    with staged(path, overwrite) as folder, ExitStack() as stack:
        source = iter(open_batches())
        # A stream's threads must not outlive a failed save.
        if hasattr(source, "close"):
            stack.callback(source.close)
        common = CommonSchema(None if schema is None else storable_schema(schema, format))
        batches: Iterable[pa.RecordBatch] = _stored(source, common, format)
        if progress:
            batches = stack.enter_context(closing(with_progress(batches, "Saving", rows)))
        shards = write_shards(batches, folder, "first", format, limit(rows))

        widened = not all(is_same_schema(shard.schema, common.schema) for shard in shards)
        if widened or (num_shards is not None and rows is None):
            batches = (conform(batch, common.schema) for batch in _consume(shards, format))
            total = sum(shard.rows for shard in shards)
            shards = write_shards(batches, folder, "second", format, limit(total))
        if not shards:
            # With no rows, one empty shard is written so that the schema is kept.
            shards = [
                ShardWriter(folder / "empty", common.schema or pa.schema([]), format).finish()
            ]
        _list_shards(folder, shards, format)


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


def save_as_they_are(
    open_batches: Callable[[], Generator[pa.RecordBatch, None, None]], path: Path
) -> None:
    """Saves the batches without changing any type, in a folder that only padwise will read.

    The shards may have different schemas.
    """
    with staged(path, overwrite=False) as folder, closing(open_batches()) as batches:
        first = next(batches, pa.record_batch([]))
        shards = write_shards(chain([first], batches), folder, "all", "arrow", _LARGEST_SHARD)
        shards = shards or [ShardWriter(folder / "empty", first.schema, "arrow").finish()]
        _list_shards(folder, shards, "arrow")


def _stored(
    batches: Iterable[pa.RecordBatch], common: CommonSchema, format: str
) -> Iterator[pa.RecordBatch]:
    """Yields each batch, converted to a storable schema that also fits all earlier batches."""
    rows = 0
    for batch in batches:
        if common.schema is None or not is_same_schema(batch.schema, common.schema):
            common.add(f"row {rows}", storable_schema(batch.schema, format))
        stored = conform(batch, common.schema)
        require_storable(stored, format)
        rows += len(batch)
        yield stored


def _consume(shards: list[Written], format: str) -> Iterator[pa.RecordBatch]:
    """Yields the shards' batches and deletes each shard once read, so the disk holds one copy."""
    for shard in shards:
        if format == "arrow":
            # The file is not memory-mapped, since Windows would then refuse to delete it.
            with pa.OSFile(str(shard.path)) as stored:
                yield from pa.ipc.open_stream(stored)
        else:
            (file,) = _files.find([shard.path])
            part = _files.Part(file, file.size, shard.rows)
            yield from _files.read_part(part, shard.schema.names)
        shard.path.unlink()


def _list_shards(folder: Path, written: list[Written], format: str) -> None:
    """Gives the shards their final names and writes the manifest.

    For Arrow, this also writes the two files that `datasets.load_from_disk` needs.
    """
    shards = []
    for index, shard in enumerate(written):
        path = shard.path.rename(folder / manifest.shard_name(index, len(written), format))
        shards.append(
            manifest.SavedShard(path.name, shard.rows, path.stat().st_size, shard.checksum)
        )
    (folder / manifest.MANIFEST).write_text(manifest.manifest_text(format, shards))
    if format == "arrow":
        # `datasets` keys its caches on the fingerprint, and takes the features from the shards.
        (folder / manifest.STATE).write_text(manifest.state_text(shards, uuid.uuid4().hex[:16]))
        (folder / manifest.INFO).write_text("{}\n")

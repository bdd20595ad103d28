"""`padwise pack`."""

import mmap
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import pyarrow as pa
from tqdm import tqdm

from padwise import _files, _save
from padwise._cli._text import print_saved
from padwise._data._dataset import Dataset
from padwise._data._packs import PackOptions
from padwise._data._source import Fragment, Source
from padwise._data._view import View
from padwise._errors import DataError
from padwise._schema._widening import with_same_columns
from padwise._util._sizes import parse_size


def run(options: Namespace) -> None:
    # Whatever can be refused is refused before the source is read.
    packing = {field.name: getattr(options, field.name) for field in fields(PackOptions)}
    PackOptions(**packing)
    shard_size = parse_size(options.max_shard_size, "--max-shard-size")
    files = _files.find(options.sources, split=options.split, retries=_files.RETRIES)
    destination = _save.prepare(options.destination, options.overwrite)

    columns = options.columns and list(dict.fromkeys(options.columns))
    _files.warn_of_lost_boundaries(files, columns)
    data = _mapped(files, columns, destination.parent, options.progress)
    packed = data.pack(**packing)
    packed.save(
        destination,
        format=options.format,
        max_shard_size=shard_size,
        num_shards=options.num_shards,
        overwrite=options.overwrite,
        progress=options.progress,
    )
    report = packed.report
    figures = {
        "rows in": f"{report.rows_in:,}",
        "rows out": f"{report.rows_out:,}",
        "tokens in": f"{report.tokens_in:,}",
        "tokens dropped": f"{report.tokens_dropped:,}",
        "fill": f"{report.fill:.2%}",
    }
    print_saved(destination, figures)


def _mapped(
    files: list[_files.File], columns: Sequence[str] | None, scratch: Path, progress: bool
) -> Dataset:
    """All the rows, in no memory of their own: what must be decoded goes to a nameless file."""
    held: list[list[pa.RecordBatch | slice]] = []
    total = sum(file.size for file in files)
    with (
        tempfile.TemporaryFile(dir=scratch) as spool,
        tqdm(
            desc="Reading",
            total=total,
            unit="B",
            unit_scale=True,
            leave=False,
            disable=None if progress else True,
            delay=1,
        ) as bar,
    ):
        for file in files:
            held.append([])
            for part in _files.parts(file, columns, retries=_files.RETRIES):
                for batch in _files.read_part(part, columns, retries=_files.RETRIES):
                    if _files.is_mapped(part, batch):
                        held[-1].append(batch)
                        continue
                    start = spool.tell()
                    with pa.ipc.new_stream(spool, batch.schema) as writer:
                        writer.write_batch(batch)
                    held[-1].append(slice(start, spool.tell()))
                bar.update(part.size)
        spool.write(b"\0")  # an empty file cannot be mapped
        spool.flush()
        spooled = pa.py_buffer(mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ))

    def resolve(entry: pa.RecordBatch | slice) -> pa.RecordBatch:
        return (
            pa.ipc.open_stream(spooled[entry]).read_next_batch()
            if isinstance(entry, slice)
            else entry
        )

    fragments = [
        Fragment(with_same_columns([resolve(entry) for entry in entries]), name=file.name)
        for file, entries in zip(files, held, strict=True)
        if entries
    ]
    if not fragments:
        raise DataError(f"{files[0].name} has no rows to pack")
    return Dataset._of(View.of(Source(fragments)))

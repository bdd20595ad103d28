"""`padwise pack`."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import pyarrow as pa
from tqdm import tqdm

from padwise import _files, _save
from padwise._cli._sources import find_sources
from padwise._cli._text import print_saved
from padwise._data._dataset import Dataset
from padwise._data._packs import PackOptions
from padwise._data._source import Fragment, Source
from padwise._data._spool import spool_in
from padwise._data.views import SourceView
from padwise._errors import DataError
from padwise._schema._widening import with_same_columns
from padwise._util._sizes import parse_size


def run(options: Namespace) -> None:
    # Whatever can be refused is refused before the source is read.
    packing = {field.name: getattr(options, field.name) for field in fields(PackOptions)}
    PackOptions(**packing)
    shard_size = parse_size(options.max_shard_size, "--max-shard-size")
    files = find_sources(options)
    destination = _save.prepare(options.destination, options.overwrite)

    columns = options.columns and list(dict.fromkeys(options.columns))
    _files.warn_of_lost_columns(files, columns)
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
    total = sum(file.whole_size for file in files)
    with (
        spool_in(scratch) as spool,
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
                    held[-1].append(batch if _files.is_mapped(part, batch) else spool.write(batch))
                bar.update(part.size)
        read = ([spool.read(it) if isinstance(it, slice) else it for it in own] for own in held)
        fragments = [
            Fragment(with_same_columns(batches), name=file.name)
            for file, batches in zip(files, read, strict=True)
            if batches
        ]
    if not fragments:
        raise DataError(f"{files[0].name} has no rows to pack")
    return Dataset._of(SourceView.of(Source(fragments)))

"""`padwise inspect`."""

import json
from argparse import Namespace
from dataclasses import asdict

import pyarrow as pa

from padwise import _files
from padwise._cli import _display
from padwise._cli._sources import find_sources
from padwise._cli._summary import summarize
from padwise._cli._survey import Survey
from padwise._errors import DataError
from padwise._util._messages import warn


def run(options: Namespace) -> None:
    if options.plot:
        _display.require_matplotlib()
    files = find_sources(options)
    verified = _verify(files) if options.verify else None
    if verified is not None and not options.json:
        print(_display.verified(verified, len(files)))
    schemas = (_files.schema_of(file, retries=_files.RETRIES) for file in files)
    schema = next(filter(len, schemas), None)
    if schema is None:
        raise DataError(f"{files[0].name} has no columns and no rows")
    survey = Survey(schema, options.column)
    for file in files:
        survey.read(file)
    types = {
        field.name: "unknown" if field.type == pa.null() else str(field.type) for field in schema
    }
    summary = summarize(len(files), types, survey, options.batch_size, options.length)
    if options.plot:
        _display.plot(summary, options.plot)
    if options.json:
        checked = {} if verified is None else {"verified_files": verified}
        print(json.dumps(asdict(summary) | checked, indent=2))
    else:
        print("\n".join(_display.lines(summary)))


def _verify(files: list[_files.File]) -> int:
    """How many of the files have a checksum. Raises unless all of those match."""
    listed = [file for file in files if file.checksum is not None]
    damaged = [
        it.name for it in listed if _files.checksum(it, retries=_files.RETRIES) != it.checksum
    ]
    if damaged:
        raise DataError(
            f"{len(damaged):,} of {len(listed):,} shards differ from their saved checksums: "
            f"{', '.join(damaged)}; copy or save them again"
        )
    if unlisted := [file for file in files if file.checksum is None]:
        warn(
            f"there are no checksums for {len(unlisted):,} of {len(files):,} files, such as "
            f"{unlisted[0].name}; pass a folder that padwise saved, or save it again to add them"
        )
    return len(listed)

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


def run(options: Namespace) -> None:
    if options.plot:
        _display.require_matplotlib()
    files = find_sources(options)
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
    print(
        json.dumps(asdict(summary), indent=2)
        if options.json
        else "\n".join(_display.lines(summary))
    )

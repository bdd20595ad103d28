"""`padwise inspect`."""

import json
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict

import numpy as np
import pyarrow as pa

from padwise import _files
from padwise._cli import _display
from padwise._cli._summary import summarize
from padwise._data._source import Fragment, Source
from padwise._data._view import View
from padwise._errors import DataError
from padwise._schema import _columns
from padwise._util import Integers


def run(options: Namespace) -> None:
    if options.plot:
        _display.require_matplotlib()
    files = _files.find(options.sources, split=options.split, retries=_files.RETRIES)
    schemas = (_files.schema_of(file, retries=_files.RETRIES) for file in files)
    schema = next(filter(len, schemas), None)
    if schema is None:
        raise DataError(f"{files[0].name} has no columns and no rows")
    column = _columns.named_or_main(_columns.classify(schema, strict=False), options.column)
    lengths = np.concatenate(
        [np.empty(0, np.int64), *(each for file in files for each in _lengths(file, column))]
    )
    types = {
        field.name: "unknown" if field.type == pa.null() else str(field.type) for field in schema
    }
    summary = summarize(len(files), types, column.name, lengths, options.batch_size, options.length)
    if options.plot:
        _display.plot(summary, options.plot)
    print(
        json.dumps(asdict(summary), indent=2)
        if options.json
        else "\n".join(_display.lines(summary))
    )


def _lengths(file: _files.File, column: _columns.Column) -> Iterator[Integers]:
    names = column.leaf.path[:1]
    row = 0
    for part in _files.parts(file, names, retries=_files.RETRIES):
        for batch in _files.read_part(part, names, retries=_files.RETRIES):
            view = View.of(Source([Fragment([batch], name=file.name, first_row=row)]))
            yield view.lengths(_columns.named_or_main(view.columns, column.name).leaf)
            row += len(batch)

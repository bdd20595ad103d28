"""Checksums by which a loader's state knows its data. They are part of that format."""

import zlib
from collections import ChainMap
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from padwise._data._packed_columns import is_packable, packed_columns
from padwise._data.views import SourceView, View, Zipped
from padwise._schema import _roles
from padwise._util import Integers

_SAMPLED_ROWS = 16


def checksum(data: bytes | Integers) -> str:
    if isinstance(data, np.ndarray):
        return f"{zlib.crc32(np.ascontiguousarray(data, '<i8').data):08x}"
    return f"{zlib.crc32(data):08x}"


def view_checksum(view: View, version: int) -> str:
    """Tells datasets, and views of one, apart by a few of their rows."""
    rows = range(len(view))
    read = _version_1_reader(view) if version == 1 else view.row
    sample = [read(row) for row in (*rows[:: len(rows) // _SAMPLED_ROWS + 1], *rows[-1:])]
    return f"{len(rows)} rows, {checksum(ascii(_portable(sample)).encode())}"


def _version_1_reader(view: View) -> Callable[[int], dict[str, Any]]:
    """Reads rows as they were for states of version 1, when packs had other columns and labels."""
    if isinstance(view, Zipped):
        readers = [_version_1_reader(part) for part in view.parts]

        def read_parts(position: int) -> dict[str, Any]:
            values = ChainMap(*(read(position) for read in readers))
            return {name: values[name] for name in view.fields if name in values}

        return read_parts
    assert isinstance(view, SourceView)
    if view.packs is not None:
        columns = _roles.classify(view.source.schema, by_fit=False)
        names = [it.name for it in columns.values() if it.name in view.packed and is_packable(it)]
        packed = packed_columns(columns, names, view.packs.options.separator)
        old = SourceView(view.source, view.order, view.packs)
        vars(old)["packed"] = {name: replace(it, ids=None) for name, it in packed.items()}
        return old.row

    def read(position: int) -> dict[str, Any]:
        fragment, row = view.source.locate(int(view.source_rows([position])[0]))
        values = view.row(position)
        if fragment.copy_of is None:
            return values
        old = _version_1_reader(fragment.copy_of)(row)
        return {name: old[name] for name in values if name in old}

    return read


def _portable(value: Any) -> Any:
    """Leaves out times and the like, whose Python types depend on what is installed."""
    if isinstance(value, int | str | bytes):
        return value
    if isinstance(value, float | np.floating):
        return float(value)
    if isinstance(value, dict):
        return {key: _portable(each) for key, each in value.items()}
    return list(map(_portable, value)) if isinstance(value, list | tuple) else None

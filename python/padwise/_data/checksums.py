"""Checksums by which a loader's state knows its data. They are part of that format."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from padwise._data.view import View
from padwise._util import Integers

_SAMPLED_ROWS = 16


def checksum(data: bytes | Integers) -> str:
    if isinstance(data, np.ndarray):
        return f"{zlib.crc32(np.ascontiguousarray(data, '<i8').data):08x}"
    return f"{zlib.crc32(data):08x}"


def view_checksum(view: View, read_row: Callable[[View, int], dict[str, Any]]) -> str:
    """Tells datasets, and views of one, apart by a few of their rows."""
    rows = range(len(view))
    sample = [read_row(view, row) for row in (*rows[:: len(rows) // _SAMPLED_ROWS + 1], *rows[-1:])]
    return f"{len(rows)} rows, {checksum(ascii(_portable(sample)).encode())}"


def _portable(value: Any) -> Any:
    """Leaves out times and the like, whose Python types depend on what is installed."""
    if isinstance(value, int | str | bytes):
        return value
    if isinstance(value, float | np.floating):
        return float(value)
    if isinstance(value, dict):
        return {key: _portable(each) for key, each in value.items()}
    return list(map(_portable, value)) if isinstance(value, list | tuple) else None

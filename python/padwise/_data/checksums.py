"""Checksums by which a saved loader state recognizes its data.

They are part of the state's format, so their values must not change.
"""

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
    """Returns the number of rows and a checksum of a few of them.

    The result tells different datasets apart, and also different views of one dataset.
    """
    rows = range(len(view))
    sample = [read_row(view, row) for row in (*rows[:: len(rows) // _SAMPLED_ROWS + 1], *rows[-1:])]
    return f"{len(rows)} rows, {checksum(ascii(_portable(sample)).encode())}"


def _portable(value: Any) -> Any:
    """Returns `value` in a form that is the same in every environment.

    Timestamps and the like become None, because their Python types depend on what is installed.
    """
    if isinstance(value, int | str | bytes):
        return value
    if isinstance(value, float | np.floating):
        return float(value)
    if isinstance(value, dict):
        return {key: _portable(member) for key, member in value.items()}
    return list(map(_portable, value)) if isinstance(value, list | tuple) else None

"""Recognizes datatrove's token files, and says which call opens them.

A `.ds` file holds bare ids. The `.ds.index` beside it has the end of each document, as uint64.
"""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from padwise._errors import DataError
from padwise._files.paths import is_url
from padwise._files.storage.store import Entry, Store
from padwise._util.messages import option

_DOCUMENTS_SAMPLED = 64


def refuse_datatrove(store: Store, source: str, entries: Iterable[Entry]) -> None:
    """Raises DataError if `entries`, which were found under `source`, are datatrove's."""
    names = (entry.name for entry in entries if entry.name.endswith(".ds"))
    paired = (name for name in names if store.entry(f"{name}.index"))
    if (first := next(paired, None)) is None:
        return
    if is_url(source):
        raise DataError(
            f"{source} holds the token files of datatrove, which are mapped; download them, and "
            "open that folder to see the call that reads them"
        )
    layouts = filter(None, map(_layout, chain([first], paired)))
    dtype, separator = next(layouts, ("uint16", None))
    keyword, flag, number = (
        ("length", "--row-length", 2048)
        if separator is None
        else ("separator", "--row-end", separator)
    )
    call = option(
        f'open them with padwise.Dataset.from_tokens({source!r}, dtype="{dtype}", '
        f"{keyword}={number})",
        f"give --dtype {dtype} {flag} {number}",
    )
    raise DataError(f"{source} holds the token files of datatrove; {call}")


def _layout(path: str) -> tuple[str, int | None] | None:
    """Returns the type of a file's ids, and the id that ends its documents if one does.

    The result is None if the index is empty, or does not fit the file.
    """
    try:
        ends = np.memmap(f"{path}.index", "<u8", "r")
        stored = np.memmap(path, np.uint8, "r")
    except ValueError:
        return None
    dtype = {2 * int(ends[-1]): "uint16", 4 * int(ends[-1]): "uint32"}.get(len(stored))
    if dtype is None:
        return None
    sampled = ends[:_DOCUMENTS_SAMPLED].astype(np.int64).clip(1, int(ends[-1]))
    last_ids = np.unique(stored.view(dtype)[sampled - 1])
    return dtype, int(last_ids[0]) if len(last_ids) == 1 else None

"""Detects folders that mean more than their files: Delta tables and their like."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from padwise._errors import DataError
from padwise._files.route import unquoted
from padwise._files.storage.retry import Retry
from padwise._files.storage.store import Entry, Store

#: The names of folders that lie within a table, so that the table's top folder is further up. Hudi
#: names partitions by numbers such as 2020/01, and Delta may use random prefixes of two characters.
_WITHIN_A_TABLE = re.compile(r"data|(bucket-)?[\d-]+|\w\w|[^=]+=.*", re.DOTALL)
#: The kinds of table that keep files which are no longer part of them. Each is recognized by the
#: subfolders of its top folder.
_TABLES = {
    frozenset({"_delta_log"}): "a Delta table",
    frozenset({".hoodie"}): "a Hudi table",
    frozenset({"snapshot", "manifest", "schema"}): "a Paimon table",
    frozenset({"_spark_metadata"}): "the output of a Spark stream",
    frozenset({"_temporary"}): "the output of an unfinished job",
}


def refuse_dead_files(store: Store, root: str, found: Iterable[Entry]) -> None:
    """Raises if the files belong to a table, such as a Delta table, that keeps obsolete files.

    `found` holds the files that were found in the folder `root`, or by a glob that starts there.
    """
    # The user did not ask to read the folders above `root` and may have no access to them, so they
    # are listed without retries.
    quiet = replace(store, retry=Retry())
    parents = {entry.parent for entry in found}
    for folder in sorted({above for parent in parents for above in _possible_tops(parent, root)}):
        kind = None
        with suppress(OSError, DataError):
            kind = _kind_of_table(quiet, folder)
        if kind:
            raise DataError(
                f"{folder} is {kind}, so its files may hold rows that were deleted, replaced "
                "or never committed; export it to Parquet, or pass its live files as a list"
            )


def _possible_tops(folder: str, root: str) -> Iterator[str]:
    """Yields `folder` and each folder above it that could be the top of the same table."""
    while True:
        yield folder
        above, _, base = folder.rpartition("/")
        is_within = len(folder) > len(root) or _WITHIN_A_TABLE.fullmatch(unquoted(folder, base))
        if not is_within or not above or above.endswith("/"):
            return
        folder = above


def _kind_of_table(store: Store, folder: str) -> str | None:
    """Returns a phrase such as "a Delta table" if `folder` is the top of a table, else None."""
    folders = {child.base: child for child in store.children(folder) if child.is_folder}
    if "metadata" in folders:
        children = store.children(folders["metadata"].name)
        if any(".metadata.json" in child.base for child in children):
            return "an Iceberg table"
    return next((kind for marks, kind in _TABLES.items() if marks <= folders.keys()), None)

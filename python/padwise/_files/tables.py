"""Folders that are more than their files: table formats, and partitions named by folder."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from padwise._files.file import readable
from padwise._files.storage.retry import Retry
from padwise._files.storage.store import Entry, Store

_PARTITION = re.compile(r"(\w[\w .-]*)=(.*)", re.DOTALL)
#: Folders that lie within a table, and are not its top.
_WITHIN_A_TABLE = re.compile(r"data|bucket-\d+|[^=]+=.*", re.DOTALL)
#: By what stands at its top, each kind of table that keeps files which are no longer part of it.
_TABLES = {
    frozenset({"_delta_log"}): "a Delta table",
    frozenset({".hoodie"}): "a Hudi table",
    frozenset({"snapshot", "manifest", "schema"}): "a Paimon table",
    frozenset({"_spark_metadata"}): "the output of a Spark stream",
    frozenset({"_temporary"}): "the output of an unfinished job",
}


def warn_of_dead_files(store: Store, root: str, found: Iterable[Entry]) -> None:
    """`found` are the files that a folder or a glob at `root` gave."""
    # The folders above may be closed to the user, and are nothing that they asked to read.
    quiet = replace(store, retry=Retry(), warnings=None)
    parents = {entry.parent for entry in found}
    for folder in sorted({above for parent in parents for above in _possible_tops(parent, root)}):
        with suppress(OSError):
            if kind := _kind_of_table(quiet, folder):
                return store.warn(
                    f"{folder} is {kind}, so its files may hold rows that were deleted, replaced "
                    "or never committed; export it to Parquet, or pass its live files as a list"
                )


def _possible_tops(folder: str, root: str) -> Iterator[str]:
    while True:
        yield folder
        above, _, base = folder.rpartition("/")
        is_within = len(folder) > len(root) or _WITHIN_A_TABLE.fullmatch(readable(folder, base))
        if not is_within or not above or above.endswith("/"):
            return
        folder = above


def _kind_of_table(store: Store, folder: str) -> str | None:
    folders = {child.base: child for child in store.children(folder) if child.is_folder}
    if "metadata" in folders:
        children = store.children(folders["metadata"].name)
        if any(".metadata.json" in child.base for child in children):
            return "an Iceberg table"
    return next((kind for marks, kind in _TABLES.items() if marks <= folders.keys()), None)


def partition_keys(names: Iterable[str]) -> dict[str, str]:
    """The keys of folders such as label=0 and label=1, each with a file that lies below one."""
    files: dict[str, dict[str, str]] = defaultdict(dict)
    for folder, name in {name.rpartition("/")[0]: name for name in names}.items():
        for piece in folder.split("/"):
            if partition := _PARTITION.fullmatch(readable(name, piece)):
                files[partition[1]][partition[2]] = name
    return {key: min(by_value.values()) for key, by_value in files.items() if len(by_value) > 1}

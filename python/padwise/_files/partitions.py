"""Finds the columns that folder names such as `lang=en` give, as pyarrow's hive partitioning."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from urllib.parse import unquote

import pyarrow as pa

from padwise._errors import DataError
from padwise._files.file import File, Partition
from padwise._files.route import unquoted

_NULL = "__HIVE_DEFAULT_PARTITION__"


def with_partitions(files: Sequence[File], sources: Sequence[str]) -> list[File]:
    """Returns the files with their partitions. `sources` has the path or glob that found each.

    A folder counts if its source does not spell it, or if its key has several values among the
    files. So "lang=en" alone gives no column, but "lang=*" and `["lang=en", "lang=de"]` do.
    """
    folders = [file.name.rpartition("/")[0] for file in files]
    spelled = {folder: _keys_and_values(folder) for folder in folders}
    values: dict[str, set[str]] = defaultdict(set)
    for own in spelled.values():
        for key, value in own.items():
            values[key].add(value)
    given = {source: _keys_and_values(source) for source in set(sources)}
    unspelled = {
        key
        for folder, source in set(zip(folders, sources, strict=True))
        for key, _ in spelled[folder].items() - given[source].items()
    }
    typed = {
        key: _typed(key, own) for key, own in values.items() if key in unspelled or len(own) > 1
    }
    partitions: dict[str, Partition] = {
        folder: tuple(
            (key, type, parsed.get(own.get(key))) for key, (type, parsed) in typed.items()
        )
        for folder, own in spelled.items()
    }
    return [
        replace(file, partition=partitions[folder])
        for file, folder in zip(files, folders, strict=True)
    ]


def _keys_and_values(path: str) -> dict[str, str]:
    """Returns the keys and the still escaped values in `path`."""
    pieces = (unquoted(path, piece).partition("=") for piece in path.split("/"))
    return {unquote(key): value for key, equals, value in pieces if key and equals}


def _typed(key: str, values: set[str]) -> tuple[str, dict[str | None, int | str]]:
    """Returns the type of a key's column, and what each of its values stands for."""
    spellings = list(values - {_NULL})
    try:
        array = pa.array([unquote(value, errors="strict") for value in spellings], pa.string())
    except UnicodeError:
        raise DataError(
            f"a folder of the partition {key!r} is not named in UTF-8; rename it"
        ) from None
    with suppress(pa.ArrowInvalid):
        array = array.cast(pa.int32())
    return str(array.type), dict(zip(spellings, array.to_pylist(), strict=True))

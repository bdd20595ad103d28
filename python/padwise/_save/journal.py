"""Records each finished shard of a save, so that a later save can take those shards over.

A shard's record lies beside it, and is written once the shard is on the disk. Neither file changes
after that. So a save takes shards over by linking them into its own stage, which harms nobody even
if their writer is still at work on another machine.

A record holds the release that wrote it in its key, so its form is no stored format.
"""

import base64
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa

from padwise._save.rows import Portion, Portions, RowAddress, Savable
from padwise._save.shards import Written
from padwise._save.staging import RECORD, sync

#: With this limit, pyarrow prints a cell without shortening it.
_ALL = 2**24


class Journal:
    """The records of the shards in `folder`. Only a save with the same `key` takes them over."""

    def __init__(self, folder: Path, key: object) -> None:
        self._folder = folder
        self._key = _digest(json.dumps([version("padwise"), key]))

    def record(self, number: int, shard: Written, last: Portion) -> None:
        """Syncs shard `number` to the disk and writes its record. `last` starts at its last row."""
        sync(shard.path)
        record = {
            "key": self._key,
            "name": shard.path.name,
            "bytes": shard.path.stat().st_size,
            "schema": base64.b64encode(shard.schema.serialize()).decode(),
            "rows": shard.rows,
            "tokens": shard.tokens,
            "checksum": shard.checksum,
            "last": last.start,
            "last_row": _row_digest(last.batch),
        }
        self._write(number, record)

    def resume(
        self, others: Iterable[Path], source: Savable
    ) -> tuple[list[Written], Portions] | None:
        """Takes over the most shards that one of the folders `others` has finished for this key.

        It returns them with the rows that follow, or None if there are none to take over.
        """
        found = ((list(self._records_in(folder)), folder) for folder in others)
        records, folder = max(found, key=lambda pair: len(pair[0]), default=([], Path()))
        if not records:
            return None
        # The key knows a function only by its name, so the last saved row is made and compared.
        portions = source.read(RowAddress(*records[-1]["last"]))
        first = next((portion for portion in portions if len(portion.batch)), None)
        try:
            if first is not None and _row_digest(first.batch) == records[-1]["last_row"]:
                shards = [self._take(number, own, folder) for number, own in enumerate(records)]
                return shards, _chained(first.without_first(1), portions)
        except FileNotFoundError:  # The save that wrote the shards has finished meanwhile.
            for path in self._folder.iterdir():
                path.unlink()
        portions.close()
        return None

    def _records_in(self, folder: Path) -> Iterator[dict[str, Any]]:
        """Yields the records from the first on, until one is missing or does not match."""
        with suppress(OSError, ValueError):
            for number in count():
                record = json.loads((folder / f"{number}{RECORD}").read_bytes())
                if record["key"] != self._key:
                    return
                if (folder / record["name"]).stat().st_size != record["bytes"]:
                    return
                yield record

    def _take(self, number: int, record: dict[str, Any], folder: Path) -> Written:
        path = self._folder / record["name"]
        try:
            os.link(folder / path.name, path)
        except OSError:  # Some file systems have no hard links.
            shutil.copyfile(folder / path.name, path)
            sync(path)
        self._write(number, record)
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(record["schema"])))
        return Written(path, schema, record["rows"], record["tokens"], record["checksum"])

    def _write(self, number: int, record: dict[str, Any]) -> None:
        # A record that a kill cuts off is no JSON, and so counts as missing.
        (path := self._folder / f"{number}{RECORD}").write_text(json.dumps(record))
        sync(path)
        sync(self._folder)


def _chained(first: Portion, rest: Portions) -> Portions:
    with closing(rest):
        yield first
        yield from rest


def _row_digest(batch: pa.RecordBatch) -> str:
    """Returns a digest of the names and values in the first row, whatever their layout."""
    cells = [_in_full(column.slice(0, 1)) for column in batch.columns]
    return _digest(json.dumps([batch.schema.names, cells]))


def _in_full(cell: pa.Array) -> str:
    try:
        return str(cell.to_string(window=_ALL, container_window=_ALL, element_size_limit=_ALL))
    except TypeError:  # Older pyarrow shortens no string.
        return str(cell.to_string(window=_ALL, container_window=_ALL))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]

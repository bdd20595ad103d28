"""Reads and writes the files in which padwise and `datasets` list a saved dataset's shards."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from padwise._errors import DataError
from padwise._files.filenames import DATASETS_CACHE

#: The underscore makes Parquet readers skip this file.
MANIFEST = "_padwise.json"
STATE = "state.json"
INFO = "dataset_info.json"
SPLITS = "dataset_dict.json"

VERSION = 1


@dataclass(frozen=True)
class SavedShard:
    """A shard's entry in a manifest. The state file of `datasets` gives only the name."""

    name: str
    rows: int | None = None
    bytes: int | None = None
    xxh3_64: str | None = None


def shard_name(index: int, count: int, format: str) -> str:
    # All indices have the same width, so that a reader that sorts by name gets the rows in order.
    digits = max(5, len(str(count)))
    return f"data-{index:0{digits}}-of-{count:0{digits}}.{format}"


def is_shard_name(name: str) -> bool:
    """Returns whether `datasets` could have given a shard this name."""
    return re.fullmatch(r"data-\d+-of-\d+\.arrow", name) is not None


def is_leftover(name: str) -> bool:
    """Returns whether the name is that of a shard or cache file that `datasets` leaves behind."""
    return is_shard_name(name) or re.fullmatch(DATASETS_CACHE, name) is not None


def manifest_text(format: str, shards: Sequence[SavedShard]) -> str:
    manifest = {"version": VERSION, "format": format, "shards": [asdict(shard) for shard in shards]}
    return json.dumps(manifest, indent=2) + "\n"


def state_text(shards: Sequence[SavedShard], fingerprint: str) -> str:
    """Returns the text of the state.json that lets `datasets` load the shards."""
    state: dict[str, Any] = {
        "_data_files": [{"filename": shard.name} for shard in shards],
        "_fingerprint": fingerprint,
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    return json.dumps(state, indent=2) + "\n"


def parse_manifest(name: str, text: bytes) -> list[SavedShard]:
    manifest = _object(name, text)
    version = manifest.get("version")
    if isinstance(version, int) and version > VERSION:
        raise DataError(
            f"{name} has format version {version}, and this padwise reads up to {VERSION}; "
            "upgrade padwise"
        )
    try:
        return [
            SavedShard(
                _plain_name(name, shard["name"]),
                int(shard["rows"]),
                int(shard["bytes"]),
                shard.get("xxh3_64"),
            )
            for shard in manifest["shards"]
        ]
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise _damaged(name) from error


def parse_state(name: str, text: bytes) -> list[SavedShard]:
    state = _object(name, text)
    if state.get("_indices_data_files") or state.get("_indices_files"):
        raise DataError(
            f"{name} keeps a row order apart from its rows, as early versions of datasets did; "
            "load it with such a version, and save it again after flatten_indices()"
        )
    try:
        return [SavedShard(_plain_name(name, shard["filename"])) for shard in state["_data_files"]]
    except (KeyError, TypeError) as error:
        raise _damaged(name) from error


def parse_splits(name: str, text: bytes) -> list[str]:
    splits = _object(name, text).get("splits")
    if not isinstance(splits, list) or not splits:
        raise _damaged(name)
    return [_plain_name(name, split) for split in splits]


def _object(name: str, text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(name) from error
    if not isinstance(value, dict):
        raise _damaged(name)
    return value


def _plain_name(name: str, value: Any) -> str:
    """Returns `value`, which the file `name` lists, and raises if it could leave the folder."""
    if not isinstance(value, str) or value in ("", ".", "..") or set(value) & set("/\\\0"):
        raise _damaged(name)
    return value


def _damaged(name: str) -> DataError:
    return DataError(
        f"{name} is not a sound list of a saved dataset's files; "
        "copy the folder again, or pass its data files as a list"
    )

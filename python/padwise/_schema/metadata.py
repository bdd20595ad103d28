"""What a schema's metadata says of its columns, and how that follows them to a new schema."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress

import pyarrow as pa

_KEY = b"padwise.separator"


def separator_ids(schema: pa.Schema) -> list[int]:
    stored = (schema.metadata or {}).get(_KEY, b"")
    return [int(each) for each in stored.split(b",") if each.isdigit()]


def with_separators(schema: pa.Schema, more: Iterable[int]) -> pa.Schema:
    own = separator_ids(schema)
    ids = dict.fromkeys([*own, *more])
    if len(ids) == len(own):
        return schema
    return schema.with_metadata({**(schema.metadata or {}), _KEY: ",".join(map(str, ids))})


def is_same_schema(schema: pa.Schema, other: pa.Schema) -> bool:
    """Equal in their fields, and in their separators."""
    return bool(schema == other) and separator_ids(schema) == separator_ids(other)


_HUGGING_FACE, _PANDAS = b"huggingface", b"pandas"


def without_pandas(schema: pa.Schema) -> dict[bytes, bytes]:
    """The metadata, less what pandas noted of a frame, which other rows or columns make untrue."""
    return {key: value for key, value in (schema.metadata or {}).items() if key != _PANDAS}


def projected_schema(schema: pa.Schema, names: Mapping[str, str]) -> pa.Schema:
    """The columns `names`, each under its new name. A `ClassLabel` stays one."""
    metadata = without_pandas(schema)
    with suppress(TypeError, KeyError, ValueError):
        described = json.loads(metadata[_HUGGING_FACE])
        features = described["info"]["features"]
        kept = {new: features[old] for old, new in names.items() if old in features}
        described["info"]["features"] = kept
        metadata[_HUGGING_FACE] = json.dumps(described).encode()
    fields = (schema.field(old).with_name(new) for old, new in names.items())
    return pa.schema(fields, metadata or None)

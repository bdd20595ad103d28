"""Reads a schema's metadata, and carries it over to the schemas that are derived from it."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress

import pyarrow as pa

_KEY = b"padwise.separator"


def separator_ids(schema: pa.Schema) -> list[int]:
    """Returns the token ids that packing put between documents, as the metadata records them."""
    stored = (schema.metadata or {}).get(_KEY, b"")
    return [int(number) for number in stored.split(b",") if number.isdigit()]


def with_separators(schema: pa.Schema, more: Iterable[int]) -> pa.Schema:
    """Returns `schema` with the ids `more` added to the separators that its metadata records."""
    own = separator_ids(schema)
    ids = dict.fromkeys([*own, *more])
    if len(ids) == len(own):
        return schema
    return schema.with_metadata({**(schema.metadata or {}), _KEY: ",".join(map(str, ids))})


def is_same_schema(schema: pa.Schema, other: pa.Schema) -> bool:
    """Returns whether the schemas have equal fields and record the same separators."""
    return bool(schema == other) and separator_ids(schema) == separator_ids(other)


_HUGGING_FACE, _PANDAS = b"huggingface", b"pandas"


def without_pandas(schema: pa.Schema) -> dict[bytes, bytes]:
    """Returns the schema's metadata without the entry that pandas wrote.

    That entry describes the original frame, so it is wrong once the rows or columns change.
    """
    return {key: value for key, value in (schema.metadata or {}).items() if key != _PANDAS}


def projected_schema(schema: pa.Schema, names: Mapping[str, str]) -> pa.Schema:
    """Returns a schema of the columns in `names`, which maps each old name to a new one.

    The Hugging Face features in the metadata are renamed too, so a `ClassLabel` stays one.
    """
    metadata = without_pandas(schema)
    with suppress(TypeError, KeyError, ValueError):
        described = json.loads(metadata[_HUGGING_FACE])
        features = described["info"]["features"]
        kept = {new: features[old] for old, new in names.items() if old in features}
        described["info"]["features"] = kept
        metadata[_HUGGING_FACE] = json.dumps(described).encode()
    fields = (schema.field(old).with_name(new) for old, new in names.items())
    return pa.schema(fields, metadata or None)

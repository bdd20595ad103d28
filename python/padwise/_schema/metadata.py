"""Reads a schema's metadata, and carries it over to the schemas that are derived from it."""

import json
from collections.abc import Mapping
from contextlib import suppress

import pyarrow as pa

from padwise._schema.notes import notes_of, with_notes

_HUGGING_FACE, _PANDAS = b"huggingface", b"pandas"


def without_pandas(schema: pa.Schema) -> dict[bytes, bytes]:
    """Returns the schema's metadata without the entry that pandas wrote.

    That entry describes the original frame, so it is wrong once the rows or columns change.
    """
    return {key: value for key, value in (schema.metadata or {}).items() if key != _PANDAS}


def projected_schema(schema: pa.Schema, names: Mapping[str, str]) -> pa.Schema:
    """Returns a schema of the columns in `names`, which maps each old name to a new one.

    The notes and the Hugging Face features are renamed too, so a `ClassLabel` stays one.
    """
    metadata = without_pandas(schema)
    with suppress(TypeError, KeyError, ValueError):
        described = json.loads(metadata[_HUGGING_FACE])
        features = described["info"]["features"]
        kept = {new: features[old] for old, new in names.items() if old in features}
        described["info"]["features"] = kept
        metadata[_HUGGING_FACE] = json.dumps(described).encode()
    fields = (schema.field(old).with_name(new) for old, new in names.items())
    notes = {names[old]: note for old, note in notes_of(schema).items() if old in names}
    return with_notes(pa.schema(fields, metadata), notes)

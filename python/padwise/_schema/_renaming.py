"""A schema with other columns or names, whose metadata still describes them."""

import json
from collections.abc import Mapping
from contextlib import suppress

import pyarrow as pa

_HUGGING_FACE, _PANDAS = b"huggingface", b"pandas"


def without_pandas(schema: pa.Schema) -> dict[bytes, bytes]:
    """The metadata, less what pandas noted of a frame, which other rows or columns make untrue."""
    return {key: value for key, value in (schema.metadata or {}).items() if key != _PANDAS}


def projected(schema: pa.Schema, names: Mapping[str, str]) -> pa.Schema:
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

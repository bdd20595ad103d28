"""A schema with other columns or names, whose metadata still describes them."""

import json
from collections.abc import Mapping
from contextlib import suppress

import pyarrow as pa

_HUGGING_FACE, _PANDAS = b"huggingface", b"pandas"


def projected(schema: pa.Schema, names: Mapping[str, str]) -> pa.Schema:
    """The columns `names`, each under its new name. A `ClassLabel` stays one."""
    metadata = {key: value for key, value in (schema.metadata or {}).items() if key != _PANDAS}
    with suppress(TypeError, KeyError, ValueError):
        described = json.loads(metadata[_HUGGING_FACE])
        features = described["info"]["features"]
        kept = {new: features[old] for old, new in names.items() if old in features}
        described["info"]["features"] = kept
        metadata[_HUGGING_FACE] = json.dumps(described)
    fields = (schema.field(old).with_name(new) for old, new in names.items())
    return pa.schema(fields, metadata or None)

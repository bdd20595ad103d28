"""Reads a schema's metadata, and carries it over to the schemas that are derived from it."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from padwise._schema.notes import notes_of, with_notes
from padwise._schema.types import is_list

_HUGGING_FACE, _PANDAS = b"huggingface", b"pandas"
_UNASKED = b"padwise.unasked"
#: pandas and Dask store an index that has no name under these.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


def as_unasked(field: pa.Field) -> pa.Field:
    """Marks a column that came unasked from a partition's name or a pandas index.

    Such columns have no say in the order of a shuffled stream.
    """
    return field.with_metadata({**(field.metadata or {}), _UNASKED: b""})


def unasked_columns(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if _UNASKED in (field.metadata or ())]


def is_unnamed_index(name: str) -> bool:
    return _UNNAMED_INDEX.fullmatch(name) is not None


def index_names(schema: pa.Schema) -> list[str]:
    """Returns the names of the levels of a pandas index, whether or not they are stored."""
    names = (level["name"] if isinstance(level, dict) else level for level in _index(schema))
    return [str(name) for name in names if name is not None and not is_unnamed_index(str(name))]


def index_ranges(schema: pa.Schema) -> dict[str, range]:
    """Returns the values of a named pandas index, if they are a range and so are not stored."""
    return {
        str(level["name"]): range(level["start"], level["stop"], level["step"])
        for level in _index(schema)
        if isinstance(level, dict) and level["name"] is not None
    }


def _index(schema: pa.Schema) -> list[Any]:
    return list((schema.pandas_metadata or {}).get("index_columns", []))


def without_pandas(schema: pa.Schema) -> dict[bytes, bytes]:
    """Returns the schema's metadata without the entry that pandas wrote.

    That entry describes the original frame, so it is wrong once the rows or columns change.
    """
    return {key: value for key, value in (schema.metadata or {}).items() if key != _PANDAS}


def class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Returns the class names of each Hugging Face `ClassLabel` column, also inside a list."""
    features = _features(schema)
    try:
        found = {
            name: features[name].get("feature", features[name])
            for name in schema.names
            if isinstance(features.get(name), dict)
        }
        return {
            name: feature["names"]
            for name, feature in found.items()
            if feature.get("_type") == "ClassLabel"
        }
    except (KeyError, AttributeError):
        return {}


def with_class_names(schema: pa.Schema, column: str, names: Sequence[str]) -> pa.Schema:
    """Returns `schema` with `column`, of integers or lists of them, described as a `ClassLabel`."""
    feature: dict[str, Any] = {"names": list(names), "_type": "ClassLabel"}
    if is_list(type := schema.field(column).type):
        # Every supported release of `datasets` reads a "Sequence" as a plain list.
        kind = "LargeList" if pa.types.is_large_list(type) else "Sequence"
        feature = {"feature": feature, "_type": kind}
    described = json.dumps({"info": {"features": _features(schema) | {column: feature}}})
    return schema.with_metadata({**(schema.metadata or {}), _HUGGING_FACE: described})


def _features(schema: pa.Schema) -> dict[str, Any]:
    try:
        return dict(json.loads(schema.metadata[_HUGGING_FACE])["info"]["features"])
    except (TypeError, KeyError, ValueError):
        return {}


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

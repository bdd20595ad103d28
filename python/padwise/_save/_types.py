"""The layout to store each column in, so that the format's usual reader can open it."""

import pyarrow as pa
from pyarrow import types

from padwise import _schema
from padwise._errors import DataError

# `datasets` opens a folder only if it has a feature for every type, and knows these extensions.
_KEPT_EXTENSIONS = ("datasets.", "arrow.json")


def storable_schema(schema: pa.Schema, format: str) -> pa.Schema:
    fields = [(field.name, _storable(field.type, field.name, format)) for field in schema]
    # What pandas noted of a frame's index is no longer true of these rows and columns.
    metadata = {key: value for key, value in (schema.metadata or {}).items() if key != b"pandas"}
    return pa.schema(fields, metadata)


def _storable(kind: pa.DataType, column: str, format: str) -> pa.DataType:
    def within(inner: pa.DataType) -> pa.DataType:
        return _storable(inner, column, format)

    kind = _schema.plain_type(kind)
    if isinstance(kind, pa.BaseExtensionType):
        return (
            kind if kind.extension_name.startswith(_KEPT_EXTENSIONS) else within(kind.storage_type)
        )
    if types.is_fixed_size_list(kind):
        return pa.list_(within(kind.value_type), kind.list_size)
    if _schema.is_list(kind):
        return (pa.list_ if types.is_list(kind) else pa.large_list)(within(kind.value_type))
    if types.is_struct(kind) and (kind.num_fields or format == "arrow"):
        return pa.struct([(field.name, within(field.type)) for field in kind])
    if types.is_map(kind) and format == "parquet":
        return kind
    if types.is_nested(kind) or types.is_interval(kind):
        other = 'save with format="parquet", or ' if types.is_map(kind) else ""
        raise DataError(
            f"column {column!r} holds {kind}, which a saved {format} folder cannot; "
            f"{other}leave it out with columns="
        )
    return kind

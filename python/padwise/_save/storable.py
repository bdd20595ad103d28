"""Chooses the type in which to store each column, so that the format's usual reader can open it."""

import functools

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from padwise._errors import DataError
from padwise._schema.metadata import without_pandas
from padwise._schema.types import is_list
from padwise._schema.unify import plain_type
from padwise._util.messages import columns_option, option

# `datasets` opens a folder only if it has a feature for every type in it. It knows the extension
# types whose names start like this. Any other extension is saved as its storage type.
_KEPT_EXTENSIONS = ("datasets.", "arrow.json")


def storable_schema(schema: pa.Schema, format: str) -> pa.Schema:
    fields = [(field.name, _storable(field.type, field.name, format)) for field in schema]
    return pa.schema(fields, without_pandas(schema))


def require_storable(batch: pa.RecordBatch, format: str) -> None:
    """Raises a `DataError` if `batch` has values that could not be read back from `format`."""
    if format == "parquet" and not parquet_takes_null_fixed_lists():
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            if _has_null_fixed_list(array):
                arrow = option('format="arrow"', "--format arrow")
                raise DataError(
                    f"column {name!r} has a null in place of a fixed-size list, which this pyarrow "
                    f"cannot read back from Parquet; upgrade it, or save with {arrow}"
                )


@functools.cache
def parquet_takes_null_fixed_lists() -> bool:
    """Returns whether this pyarrow can write a null fixed-size list to Parquet and read it back."""
    sink = pa.BufferOutputStream()
    try:
        pq.write_table(pa.table({"x": pa.array([[1], None, [2]], pa.list_(pa.int8(), 1))}), sink)
        pq.ParquetFile(sink.getvalue()).read(use_threads=False)
    except pa.ArrowException:
        return False
    return True


def _has_null_fixed_list(array: pa.Array) -> bool:
    if types.is_struct(array.type):
        return any(map(_has_null_fixed_list, array.flatten()))
    if types.is_fixed_size_list(array.type) and array.null_count:
        return True
    return is_list(array.type) and _has_null_fixed_list(array.flatten())


def _storable(kind: pa.DataType, column: str, format: str) -> pa.DataType:
    """Returns the type in which to store `kind`, or raises a `DataError` if `format` has none."""

    def within(inner: pa.DataType) -> pa.DataType:
        return _storable(inner, column, format)

    kind = plain_type(kind)
    if isinstance(kind, pa.BaseExtensionType):
        return (
            kind if kind.extension_name.startswith(_KEPT_EXTENSIONS) else within(kind.storage_type)
        )
    if types.is_fixed_size_list(kind):
        return pa.list_(within(kind.value_type), kind.list_size)
    if is_list(kind):
        return (pa.list_ if types.is_list(kind) else pa.large_list)(within(kind.value_type))
    if types.is_struct(kind) and (kind.num_fields or format == "arrow"):
        return pa.struct([(field.name, within(field.type)) for field in kind])
    if types.is_map(kind) and format == "parquet":
        return kind
    if types.is_nested(kind) or types.is_interval(kind):
        parquet = option('format="parquet"', "--format parquet")
        other = f"save with {parquet}, or " if types.is_map(kind) else ""
        raise DataError(
            f"column {column!r} holds {kind}, which a saved {format} folder cannot; "
            f"{other}open the data with {columns_option()} to leave it out"
        )
    return kind

"""One schema for chunks that were written differently, and the casts that lead to it."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from pyarrow import types

from padwise._errors import DataError
from padwise._schema.chats import (
    as_json_text,
    as_written,
    is_chat_struct,
    text_type,
    with_chats_as_text,
)
from padwise._schema.implied import implied_fields, with_implied
from padwise._schema.keys import KeyCount
from padwise._schema.metadata import class_names
from padwise._schema.notes import is_same_schema, merged
from padwise._schema.types import is_list, list_array, list_lengths, offsets_of
from padwise._util.messages import columns_option

_GIVEN_TYPES = "for CSV, the read option column_types gives it one type"


def plain_type(type: pa.DataType) -> pa.DataType:
    """Returns `type` without view types, dictionary encoding and run-end encoding.

    A slice of such an array keeps whole buffers alive, and Parquet and `datasets` cannot store all
    of these types.
    """
    if types.is_dictionary(type) or types.is_run_end_encoded(type):
        return plain_type(type.value_type)
    if types.is_string_view(type):
        return pa.large_string()
    if types.is_binary_view(type):
        return pa.large_binary()
    if types.is_struct(type):
        return pa.struct([_plain_field(field) for field in type])
    if types.is_fixed_size_list(type):
        return pa.list_(_plain_field(type.value_field), type.list_size)
    if is_list(type):
        new_list = pa.list_ if types.is_list(type) else pa.large_list
        return new_list(_plain_field(type.value_field))
    return type


def _plain_field(field: pa.Field) -> pa.Field:
    return field.with_type(plain_type(field.type))


def unify_schemas(schemas: Iterable[tuple[str, pa.Schema]], remedy: str | None = None) -> pa.Schema:
    """Returns a schema of plain types that can hold the rows of all `schemas`.

    Each schema comes with its origin, such as a file's name, for use in error messages. `remedy`
    says how to make the columns agree, where the sources are not opened with `columns`.
    """
    first_origin, last, unified = "", None, None
    classes, keys = _Classes(), KeyCount()
    for origin, schema in schemas:
        if last is not None and schema.equals(last, check_metadata=True):
            continue
        last, plain = schema, pa.schema(map(_plain_field, schema), schema.metadata)
        classes.add(origin, schema)
        if unified is None:
            first_origin, unified = origin, plain
            continue
        implied = [*implied_fields(plain, unified), *implied_fields(unified, plain)]
        differing = set(plain.names) ^ set(unified.names)
        if lone := sorted(differing - {field.name for field in implied}):
            has, lacks = (
                (origin, first_origin) if lone[0] in plain.names else (first_origin, origin)
            )
            raise DataError(
                f"column {lone[0]!r} is in {has} but not in {lacks}; "
                + (remedy or f"{columns_option()} chooses the ones that all have")
            )
        unified, plain = with_chats_as_text(unified, plain), with_chats_as_text(plain, unified)
        keys.add(origin, unified)
        keys.add(origin, plain)
        try:
            unified = pa.unify_schemas([unified, plain], promote_options="permissive")
        except pa.ArrowException as error:
            raise DataError(
                f"{origin} and {first_origin} disagree on the type of a column ({error}); "
                + (remedy or f"{columns_option()} leaves it out, and {_GIVEN_TYPES}")
            ) from None
        unified = merged(unified, plain, f"{origin} and {first_origin}")
    return pa.schema([]) if unified is None else unified


class CommonSchema:
    """A schema that widens as chunks arrive, so that it can hold the rows of all of them."""

    def __init__(self, schema: pa.Schema | None = None, remedy: str | None = None) -> None:
        self.schema, self._remedy = schema, remedy
        self._classes = _Classes()

    def add(self, origin: str, schema: pa.Schema) -> pa.Schema:
        self._classes.add(origin, schema)
        if self.schema is None:
            self.schema = schema
        elif not is_same_schema(schema, self.schema):
            schemas = [("the rows before", self.schema), (origin, schema)]
            self.schema = unify_schemas(schemas, self._remedy)
        return self.schema


class _Classes:
    """Refuses a `ClassLabel` column whose class names differ from those in an earlier schema."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[str, list[str]]] = {}

    def add(self, origin: str, schema: pa.Schema) -> None:
        for column, names in class_names(schema).items():
            first_origin, first_names = self._first.setdefault(column, (origin, names))
            if names != first_names:
                raise DataError(
                    f"column {column!r} numbers its classes differently in {origin} and "
                    f"{first_origin}; cast both to one ClassLabel first"
                )


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Returns `batch` with the columns and types of `schema`, which `unify_schemas` made."""
    if not schema.names:
        return batch
    if batch.num_columns < len(schema):
        batch = with_implied(batch, schema)
    columns = [cast_array(batch[field.name], field.type, field.name) for field in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def with_same_columns(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Returns the batches, each with null columns added for those that only the others have."""
    names = list(dict.fromkeys(name for batch in batches for name in batch.schema.names))
    return [with_null_columns(batch, names) for batch in batches]


def with_null_columns(batch: pa.RecordBatch, names: list[str]) -> pa.RecordBatch:
    """Returns `batch` with the columns `names`, filling those that it lacks with nulls.

    A column may be missing because no row in a block of JSON has that key, for example.
    """
    if batch.schema.names == names:
        return batch
    present = set(batch.schema.names)
    arrays = [batch[name] if name in present else pa.nulls(len(batch)) for name in names]
    return pa.RecordBatch.from_arrays(arrays, names, metadata=batch.schema.metadata)


def cast_array(array: pa.Array, type: pa.DataType, name: str) -> pa.Array:
    """Casts like `array.cast`, but also handles the views and encodings that pyarrow cannot.

    pyarrow casts some of those wrongly, and does not support others.
    """
    if type == text_type(name) and is_chat_struct(pa.field(name, array.type)):
        return as_json_text(name, as_written(array))
    try:
        return _cast(array, type)
    except pa.ArrowException as error:
        raise DataError(f"column {name!r} cannot be read as {type}: {error}") from None


def _cast(array: pa.Array, type: pa.DataType) -> pa.Array:
    if array.type == type:
        return array
    if types.is_null(array.type):
        return pa.nulls(len(array), type)
    if types.is_dictionary(array.type):
        if plain_type(array.dictionary.type) == array.dictionary.type:
            return _cast(array.dictionary.take(array.indices), type)
        return _cast(array.dictionary, type).take(array.indices)
    if types.is_run_end_encoded(array.type):
        rows = np.arange(array.offset, array.offset + len(array))
        runs = np.searchsorted(array.run_ends, rows, "right")
        first, count = array.find_physical_offset(), array.find_physical_length()
        return _cast(array.values.slice(first, count), type).take(runs - first)
    # The pyarrow kernels below do not check offsets, so bad ones must be caught first.
    array.validate(full=True)
    nulls = array.is_null() if array.null_count else None
    if types.is_struct(array.type) and types.is_struct(type):
        present = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        absent = pa.nulls(len(array))
        children = [_cast(present.get(field.name, absent), field.type) for field in type]
        return pa.StructArray.from_arrays(children, fields=list(type), mask=nulls)
    if is_list(array.type) and (types.is_list(type) or types.is_large_list(type)):
        offsets = offsets_of(list_lengths(array))
        return list_array(type, offsets, _cast(array.flatten(), type.value_type), nulls)
    if types.is_fixed_size_list(array.type) and types.is_fixed_size_list(type):
        values = array.values.slice(array.offset * type.list_size, len(array) * type.list_size)
        validity = array.is_valid().buffers()[1] if array.null_count else None
        children = [_cast(values, type.value_type)]
        return pa.Array.from_buffers(type, len(array), [validity], children=children)
    return array.cast(type)

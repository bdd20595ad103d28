"""Arrow types: what they hold, and one schema for chunks that were written differently."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from padwise._errors import DataError

MAX_DEPTH = 8

Path = tuple[str, ...]
Kind = Literal["int", "float", "bool", "null", "text", "other"]


@dataclass(frozen=True)
class Leaf:
    """A column that is no struct. `path` leads to it through the structs around it."""

    path: Path
    type: pa.DataType
    #: One entry for each level of lists: its size where the type fixes it.
    sizes: tuple[int | None, ...]
    values: pa.DataType

    @classmethod
    def of(cls, path: Path, type: pa.DataType) -> "Leaf":
        sizes, values = [], storage(type)
        while is_list(values):
            sizes.append(values.list_size if types.is_fixed_size_list(values) else None)
            values = storage(values.value_type)
        if getattr(type, "extension_name", "").startswith("datasets."):
            sizes = list(getattr(type, "shape", sizes))  # Array2D and the like store plain lists.
        return cls(path, type, tuple(sizes), values)

    @property
    def tensor_shape(self) -> list[int] | None:
        """The shape of a fixed-shape tensor, unless it is stored in another order of axes."""
        if not isinstance(self.type, pa.FixedShapeTensorType):
            return None
        axes = self.type.permutation or []
        return list(self.type.shape) if axes == sorted(axes) else None

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def depth(self) -> int:
        return len(self.sizes)

    @property
    def kind(self) -> Kind:
        if types.is_integer(self.values):
            return "int"
        if types.is_floating(self.values):
            return "float"
        if types.is_boolean(self.values):
            return "bool"
        if types.is_null(self.values):
            # Lists that are all empty have no type of their own.
            return "int" if self.sizes else "null"
        return "text" if self.values in (pa.string(), pa.large_string()) else "other"

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("int", "float", "bool")


def leaves(fields: Iterable[pa.Field], parent: Path = ()) -> Iterator[Leaf]:
    seen = set()
    for field in fields:
        path, inner = (*parent, field.name), storage(field.type)
        if field.name in seen:
            raise DataError(f"two columns are named {'.'.join(path)!r}; rename one")
        seen.add(field.name)
        if types.is_struct(inner) and inner.num_fields:
            yield from leaves(inner, path)
        else:
            yield Leaf.of(path, field.type)


def storage(type: pa.DataType) -> pa.DataType:
    return storage(type.storage_type) if isinstance(type, pa.BaseExtensionType) else type


def storage_array(array: pa.Array) -> pa.Array:
    return storage_array(array.storage) if isinstance(array, pa.ExtensionArray) else array


def is_list(type: pa.DataType) -> bool:
    plain = types.is_list(type) or types.is_large_list(type) or types.is_fixed_size_list(type)
    return bool(plain or _is_list_view(type))


def _is_list_view(type: pa.DataType) -> bool:
    return bool(types.is_list_view(type) or types.is_large_list_view(type))


def plain_type(type: pa.DataType) -> pa.DataType:
    """`type` without views and encodings.

    Their slices drag whole buffers along, and Parquet and `datasets` cannot store all of them.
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


def unify(schemas: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
    """The plain schema that holds the rows of all `schemas`, each given with its origin."""
    first_origin, last, unified = "", None, None
    for origin, schema in schemas:
        if last is not None and schema.equals(last, check_metadata=True):
            continue
        last, plain = schema, pa.schema(map(_plain_field, schema), schema.metadata)
        if unified is None:
            first_origin, unified = origin, plain
            continue
        if lone := sorted(set(plain.names) ^ set(unified.names)):
            has, lacks = (first_origin, origin)[:: 1 if lone[0] in unified.names else -1]
            raise DataError(
                f"column {lone[0]!r} is in {has} but not in {lacks}; "
                "columns=[...] chooses the ones that all have"
            )
        own, known = _class_names(plain), _class_names(unified)
        if mixed := [name for name in own if known.get(name, own[name]) != own[name]]:
            raise DataError(
                f"column {mixed[0]!r} numbers its classes differently in {origin} and "
                f"{first_origin}; cast both to one ClassLabel first"
            )
        try:
            unified = pa.unify_schemas([unified, plain], promote_options="permissive")
        except pa.ArrowException as error:
            raise DataError(
                f"{origin} and {first_origin} disagree on the type of a column ({error}); "
                "columns=[...] leaves it out"
            ) from error
    return pa.schema([]) if unified is None else unified


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The names of each Hugging Face `ClassLabel` column, or list of them."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        found = {name: features.get(name, {}) for name in schema.names}
        found = {name: it.get("feature", it) for name, it in found.items() if isinstance(it, dict)}
        return {name: it["names"] for name, it in found.items() if it.get("_type") == "ClassLabel"}
    except (TypeError, KeyError, AttributeError, ValueError):
        return {}


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """`batch` with the columns and types of `schema`, which `unify` made."""
    if not schema.names:
        return batch
    columns = [cast(batch[field.name], field.type, field.name) for field in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def cast(array: pa.Array, type: pa.DataType, name: str) -> pa.Array:
    """Like `array.cast`, which gets views and encodings wrong or does not know them."""
    try:
        return _cast(array, type)
    except pa.ArrowException as error:
        raise DataError(f"column {name!r} cannot be read as {type}: {error}") from error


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
    # The kernels below trust offsets.
    array.validate(full=True)
    nulls = array.is_null() if array.null_count else None
    if types.is_struct(array.type) and types.is_struct(type):
        present = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        absent = pa.nulls(len(array))
        children = [_cast(present.get(field.name, absent), field.type) for field in type]
        return pa.StructArray.from_arrays(children, fields=list(type), mask=nulls)
    if is_list(array.type) and (types.is_list(type) or types.is_large_list(type)):
        offsets = np.concatenate([[0], np.cumsum(list_lengths(array))])
        return list_array(type, offsets, _cast(array.flatten(), type.value_type), nulls)
    if types.is_fixed_size_list(array.type) and types.is_fixed_size_list(type):
        values = array.values.slice(array.offset * type.list_size, len(array) * type.list_size)
        validity = array.is_valid().buffers()[1] if array.null_count else None
        children = [_cast(values, type.value_type)]
        return pa.Array.from_buffers(type, len(array), [validity], children=children)
    return array.cast(type)


def list_lengths(array: pa.Array) -> NDArray[np.int64]:
    """The length of each list, and 0 for a null."""
    array = storage_array(array)
    if types.is_null(array.type):
        return np.zeros(len(array), np.int64)
    lengths = array.value_lengths()
    return np.array(lengths.fill_null(0) if lengths.null_count else lengths, np.int64)


def list_array(
    type: pa.DataType, offsets: NDArray[np.int64], values: pa.Array, nulls: pa.Array | None = None
) -> pa.Array:
    """A list or large list array."""
    if types.is_list(type):
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, type, mask=nulls)
    return pa.LargeListArray.from_arrays(offsets, values, type, mask=nulls)

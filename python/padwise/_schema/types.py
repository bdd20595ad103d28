"""Arrow types and what they hold."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from padwise._errors import DataError
from padwise._util import Integers

MAX_DEPTH = 8

Path = tuple[str, ...]
Kind = Literal["int", "float", "bool", "null", "text", "other"]


@dataclass(frozen=True)
class Leaf:
    """A column or struct member that has no members itself.

    `path` leads to it through the structs around it.
    """

    path: Path
    type: pa.DataType
    #: The size of each level of lists, outermost first, or None where the type does not fix it.
    sizes: tuple[int | None, ...]
    #: The type of the values inside all the lists.
    values: pa.DataType

    @classmethod
    def of(cls, path: Path, type: pa.DataType) -> "Leaf":
        sizes, values = [], storage_type(type)
        while is_list(values):
            sizes.append(values.list_size if types.is_fixed_size_list(values) else None)
            values = storage_type(values.value_type)
        if getattr(type, "extension_name", "").startswith("datasets."):
            sizes = list(getattr(type, "shape", sizes))  # Array2D and the like store plain lists.
        return cls(path, type, tuple(sizes), values)

    def unflattened(self) -> "Leaf":
        """Returns this leaf with one level for each axis, if it is a fixed-shape tensor.

        Such a tensor is stored as one flat list. A tensor whose axes are permuted stays flat.
        """
        if not isinstance(self.type, pa.FixedShapeTensorType):
            return self
        axes, shape = self.type.permutation or [], tuple(self.type.shape)
        return replace(self, sizes=shape) if shape and axes == sorted(axes) else self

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
    """Yields a leaf for each field, and for a struct, the leaves of its members instead."""
    seen = set()
    for field in fields:
        path, inner = (*parent, field.name), storage_type(field.type)
        if field.name in seen:
            raise DataError(f"two columns are named {'.'.join(path)!r}; rename one")
        seen.add(field.name)
        if types.is_struct(inner) and inner.num_fields:
            yield from leaves(inner, path)
        else:
            yield Leaf.of(path, field.type)


def inner_types(root: pa.DataType) -> Iterator[tuple[pa.DataType, int]]:
    """Yields `root` and every type within it, each with its depth below `root`."""
    pending = [(root, 0)]
    while pending:
        kind, depth = pending.pop()
        yield kind, depth
        pending += [(kind.field(at).type, depth + 1) for at in range(kind.num_fields)]


def storage_type(type: pa.DataType) -> pa.DataType:
    return storage_type(type.storage_type) if isinstance(type, pa.BaseExtensionType) else type


def storage_array(array: pa.Array) -> pa.Array:
    return storage_array(array.storage) if isinstance(array, pa.ExtensionArray) else array


def unflattened(tensors: pa.Array, shape: Sequence[Any]) -> pa.Array:
    """Returns fixed-shape tensors as nested fixed-size lists, without copying their values."""
    flat = storage_array(tensors)
    array, rows = flat.values, flat.offset + len(flat)
    for axis in range(len(shape) - 1, 0, -1):
        type, count = pa.list_(array.type, shape[axis]), rows * math.prod(shape[:axis])
        array = pa.Array.from_buffers(type, count, [None], children=[array])
    type, validity = pa.list_(array.type, shape[0]), flat.buffers()[:1]
    return pa.Array.from_buffers(type, len(flat), validity, offset=flat.offset, children=[array])


def is_list(type: pa.DataType) -> bool:
    plain = types.is_list(type) or types.is_large_list(type) or types.is_fixed_size_list(type)
    return bool(plain or _is_list_view(type))


def _is_list_view(type: pa.DataType) -> bool:
    return bool(types.is_list_view(type) or types.is_large_list_view(type))


def empty_batch(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def combined(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Returns `batches` as one, unless their dictionaries together outgrow their type of index."""
    try:
        return list(pa.Table.from_batches(batches).combine_chunks().to_batches())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return batches


def list_lengths(array: pa.Array) -> Integers:
    """Returns the length of each list, and 0 for a null."""
    array = storage_array(array)
    if types.is_null(array.type):
        return np.zeros(len(array), np.int64)
    lengths = array.value_lengths()
    return np.array(lengths.fill_null(0) if lengths.null_count else lengths, np.int64)


def offsets_of(lengths: NDArray[Any]) -> Integers:
    """Returns the offsets of lists that have `lengths`. For `[2, 0, 3]`, that is `[0, 2, 2, 5]`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def list_array(
    type: pa.DataType, offsets: Integers, values: pa.Array, nulls: pa.Array | None = None
) -> pa.Array:
    """Returns an array of `type`, which is a list or large list type."""
    if types.is_list(type):
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, type, mask=nulls)
    return pa.LargeListArray.from_arrays(offsets, values, type, mask=nulls)


def lists_of(items: pa.Array, lengths: Integers) -> pa.Array:
    """Returns `items` split into consecutive lists of the given `lengths`."""
    kind = pa.list_ if len(items) < 2**31 else pa.large_list
    return list_array(kind(items.type), offsets_of(lengths), items)


def rows_of(values: NDArray[Any]) -> pa.Array:
    """Returns an Arrow array with an item for each index along the first axis of `values`.

    Further axes become fixed-size lists. The result may share the memory of `values`.
    """
    array = pa.array(values.reshape(-1))
    for axis in range(values.ndim - 1, 0, -1):
        type, count = pa.list_(array.type, values.shape[axis]), math.prod(values.shape[:axis])
        array = pa.Array.from_buffers(type, count, [None], children=[array])
    return array

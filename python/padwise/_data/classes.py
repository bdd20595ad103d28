"""Numbers the classes of a column, and splits rows so that each class keeps its share."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from padwise._data.project import parts_of, with_columns, zipped
from padwise._data.source_view import SourceView
from padwise._data.view import View
from padwise._errors import DataError
from padwise._schema.metadata import class_names, with_class_names, without_pandas
from padwise._schema.types import is_list, list_array, list_lengths, offsets_of
from padwise._util import Integers


def class_encoded(view: View, name: str) -> View:
    """Returns `view` with the column `name` as a `ClassLabel`, or as lists of one."""
    if name in class_names(view.schema):
        raise DataError(f"column {name!r} is a ClassLabel already, so it needs no encoding")
    column = view.chunked(name)
    has_lists = is_list(column.type)
    distinct = _distinct(name, pc.list_flatten(column) if has_lists else column).drop_null()
    spelled = list(map(str, distinct.to_pylist()))
    order = sorted(range(len(spelled)), key=spelled.__getitem__)
    classes = distinct.take(pa.array(order, pa.int64()))

    def encoded(chunk: pa.Array) -> pa.Array:
        values = chunk.flatten() if has_lists else chunk
        numbers = pc.index_in(values, classes, skip_nulls=True).cast(pa.int64())
        if not has_lists:
            return numbers
        offsets = offsets_of(list_lengths(chunk))
        return list_array(pa.list_(pa.int64()), offsets, numbers, chunk.is_null())

    field = pa.field(name, pa.list_(pa.int64()) if has_lists else pa.int64())
    fields = (field if own.name == name else own for own in view.schema)
    schema = pa.schema(fields, without_pandas(view.schema))
    schema = with_class_names(schema, name, [spelled[at] for at in order])
    batches = [
        pa.record_batch([encoded(chunk)], schema=pa.schema([field], schema.metadata))
        for chunk in column.chunks
    ]
    others = [own for own in view.fields if own != name]
    parts = parts_of(with_columns(view, others)) if others else []
    return zipped([*parts, SourceView.of_batches(batches)], schema)


def stratified(view: View, name: str, count: int) -> tuple[Integers, Integers]:
    """Returns the positions of the training rows and of `count` test rows, in the view's order.

    Each class gives its first rows to the test, as many as its share of `count`. The shares that
    are closest to the next row are rounded up, and in a tie, those whose class comes first.
    """
    column = view.chunked(name)
    distinct = _distinct(name, column)
    classes = pc.index_in(column, distinct).to_numpy()
    sizes = np.bincount(classes)
    if (sizes == 1).any():
        lone = distinct[int(np.argmax(sizes == 1))].as_py()
        raise DataError(
            f"column {name!r} has only one row of the class {lone!r:.60}, which cannot be on both "
            "sides; filter such rows out, or leave stratify_by_column out"
        )
    shares, remainders = np.divmod(sizes * count, len(view))
    shares[np.argsort(-remainders, kind="stable")[: count - shares.sum()]] += 1
    by_class, is_test = np.argsort(classes, kind="stable"), np.empty(len(view), bool)
    is_test[by_class] = np.arange(len(view)) < np.repeat(sizes.cumsum() - sizes + shares, sizes)
    return np.flatnonzero(~is_test), np.flatnonzero(is_test)


def _distinct(name: str, values: pa.ChunkedArray) -> pa.Array:
    """Returns the distinct values, in the order in which they first occur."""
    if pa.types.is_nested(values.type) or isinstance(values.type, pa.BaseExtensionType):
        raise DataError(
            f"column {name!r} holds {values.type}, and a class is a single text or number; make "
            "such a column with map_batches"
        )
    return pc.unique(values)

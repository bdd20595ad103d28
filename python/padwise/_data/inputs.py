"""Turns whatever a user passes into a view. A `Dataset` arrives here as its own view."""

import os
from collections.abc import Collection, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from padwise import _files
from padwise._data import cache, huggingface
from padwise._data.cells import ObjectCells, to_table, transpose
from padwise._data.fragment import Fragment, Origin, table_batches
from padwise._data.join import joined
from padwise._data.project import with_columns
from padwise._data.rows import Row, metadata_of_rows
from padwise._data.source import Source
from padwise._data.source_view import SourceView
from padwise._data.view import View
from padwise._errors import DataError
from padwise._schema.choosing import (
    columns_to_read,
    require_columns,
    with_boundaries,
    with_chosen_columns,
)
from padwise._schema.metadata import as_unasked
from padwise._schema.names import INPUT_IDS, check_dicts_hold_columns
from padwise._schema.types import empty_batch, storage_array, storage_type
from padwise._util import optional
from padwise._util.messages import Warnings
from padwise._util.pickling import Pickled


class ArrowArrayExportable(Protocol):
    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, object]: ...


class ArrowStreamExportable(Protocol):
    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


def open_source(
    source: Any,
    columns: Sequence[str] | None,
    split: str | None,
    cache_dir: str | None = None,
    options: _files.ReadOptions | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> View:
    """Opens the `source` argument of `Dataset` as a view. The items of a list are joined."""
    items = source if isinstance(source, list | tuple) else [source]
    if options and options.given() and not any(map(_is_path, items)):
        raise ValueError("read_options was given, but the source is no file")
    if isinstance(source, View) and columns is None and split is None:
        return source
    if not items:
        raise DataError("the list of sources is empty")
    if all(map(_is_path, items)):
        items = [tuple(items)]
    with Warnings().covering():
        view = joined(
            [_open(item, columns, split, cache_dir, options, storage_options) for item in items]
        )
    if items is source and _are_rows(items):
        check_dicts_hold_columns([column.leaf for column in view.columns.values()])
    return view


def open_batch(data: Any, columns: Sequence[str] | None) -> View:
    """Opens the data passed to a collator as a view, which may have more than `columns`."""
    if isinstance(data, View):
        return data
    if _is_path(data) or huggingface.is_a(data, "DatasetDict"):
        raise TypeError(f"a {type(data).__name__} is no batch; open it with padwise.Dataset")
    metadata: dict[bytes, bytes] = {}
    if isinstance(data, list | tuple):
        if data and all(type(row) is Row and not row._changed for row in data):
            return _join_rows(data)
        if data and not _are_rows(data):
            return joined([_open(item, columns, None) for item in data])
        metadata = metadata_of_rows(data)
        present = {name for row in data if _is_columns(row) for name in row} if columns else ()
        data = transpose(data, with_boundaries(present, columns) if data and columns else None)
    if not _is_columns(data):
        return _open(data, columns, None)
    objects: ObjectCells = {}
    batches = arrow_batches(data, columns, objects)
    if metadata:
        batches = [batch.replace_schema_metadata(metadata) for batch in batches]
    return SourceView.of(Source([Fragment(batches)], objects=objects))


def is_one_batch(value: object) -> bool:
    """Returns whether `value` is a single table or column, and not an iterable of batches."""
    is_arrow = hasattr(value, "__arrow_c_array__") or hasattr(value, "__arrow_c_stream__")
    return (
        (is_arrow and isinstance(value, Sized))  # A reader of batches has no length.
        or isinstance(value, Mapping)
        or hasattr(value, "iloc")
        or is_polars_frame(value)
    )


def is_polars_frame(value: object) -> bool:
    return hasattr(value, "get_column") and not hasattr(value, "iloc")


def is_lazy_frame(value: object) -> bool:
    return optional.is_a(value, "polars", "LazyFrame")


def lazy_columns(frame: Any, columns: Sequence[str] | None) -> Any:
    """Returns a polars `LazyFrame` that computes only `columns`."""
    if columns is None:
        return frame
    return frame.select(_chosen(frame.collect_schema().names(), columns))


def _chosen(present: Collection[str], columns: Sequence[str]) -> list[str]:
    """Returns `columns` with the boundaries of their packs, and refuses one that is not present."""
    return require_columns(present, with_boundaries(present, columns))


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_columns(value: object) -> bool:
    return isinstance(value, Mapping) and not huggingface.is_a(value, "DatasetDict")


def _are_rows(items: Sequence[Any]) -> bool:
    """Returns whether a list starts with a dict, and so could be a list of rows."""
    return bool(items) and _is_columns(items[0])


def _join_rows(rows: Sequence[Row]) -> View:
    """Copies light rows of several views into one view, and keeps their order.

    A shuffled stream yields such rows, since each of its windows is a separate view.
    """
    members: dict[View, list[int]] = {}
    for number, row in enumerate(rows):
        members.setdefault(row._view, []).append(number)
    fragments = [
        Fragment([view.take([rows[number]._position for number in numbers])])
        for view, numbers in members.items()
    ]
    return SourceView.of(Source(fragments, np.argsort(np.concatenate(list(members.values())))))


def _open(
    item: Any,
    columns: Sequence[str] | None,
    split: str | None,
    cache_dir: str | None = None,
    options: _files.ReadOptions | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> View:
    """Opens one source as a view. A tuple of paths counts as one source."""
    if _is_path(item) or (isinstance(item, tuple) and item and all(map(_is_path, item))):
        paths = item if isinstance(item, tuple) else [item]
        files = _files.find(paths, split=split, storage_options=storage_options, options=options)
        return open_files(files, columns, cache_dir)
    if huggingface.is_a(item, "DatasetDict"):
        item = huggingface.choose_split(item, split)
    elif split is not None:
        raise ValueError(f"split={split!r} was given, but the source has no splits")
    if huggingface.is_a(item, "Dataset"):
        fragment, order = huggingface.open_dataset(item, columns)
        return SourceView.of(Source([fragment], order))
    if isinstance(item, View):
        if columns is None:
            return item
        if not columns:
            raise ValueError("columns is empty; name at least one, or leave it out")
        return with_columns(item, columns_to_read(item.schema, columns))
    return open_columns(item, columns)


def open_columns(data: Any, columns: Sequence[str] | None = None) -> SourceView:
    return SourceView.of_batches(arrow_batches(data, columns))


def open_files(
    files: Sequence[_files.File], columns: Sequence[str] | None, cache_dir: str | None
) -> View:
    fragments = [_open_file(file, columns, cache_dir) for file in files]
    return SourceView.of(Source(fragments))


def _open_file(file: _files.File, columns: Sequence[str] | None, cache_dir: str | None) -> Fragment:
    if cache_dir is not None and not _files.can_map(file):
        return cache.decoded(file, columns, cache_dir)
    stamp = f"{cache.file_stamp(file)}{columns}" if file.is_local else None
    origin = FileOrigin(file, columns)
    return Fragment(origin.read(), file.name, origin=origin, stamp=stamp)


@dataclass(frozen=True)
class FileOrigin(Origin):
    """A file and the columns to read from it."""

    _pickled = Pickled("file origin", "file", "columns")

    file: _files.File
    columns: Sequence[str] | None

    def read(self) -> Sequence[pa.RecordBatch]:
        return _files.read(self.file, self.columns)


def arrow_batches(
    data: Any, columns: Sequence[str] | None = None, objects: ObjectCells | None = None
) -> list[pa.RecordBatch]:
    """Returns Arrow data, a data frame or a mapping of columns as at least one record batch."""
    index: dict[str, Any] = {}
    if huggingface.is_a(data, "Dataset"):
        return list(_open(data, columns, None).batches())
    if is_lazy_frame(data):
        data = lazy_columns(data, columns).collect()
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        if not data.columns.is_unique:
            raise DataError(f"two columns have the same name among {list(data.columns)}")
        index = _named_index(data)
        data = {str(name): cells for name, cells in data.items()} | index
    elif is_polars_frame(data) and columns is not None:
        # The columns are selected first, because polars has types that pyarrow cannot import.
        data = data[_chosen(data.columns, columns)]
    if isinstance(data, Mapping):
        names = data.keys() if columns is None else _chosen(data.keys(), columns)
        data = to_table({name: data[name] for name in names}, objects)
    if index and columns is None:
        fields = [as_unasked(field) if field.name in index else field for field in data.schema]
        data = pa.Table.from_arrays(data.columns, schema=pa.schema(fields))
    try:
        batches = with_chosen_columns(_import(data), columns)
        for batch in batches:
            batch.validate()
    except (pa.ArrowInvalid, pa.ArrowIndexError) as error:
        raise DataError(f"the Arrow data is corrupt: {error}") from None
    return batches


def _named_index(frame: Any) -> dict[str, Any]:
    """Returns the levels of a pandas frame's index that have a name which no column has."""
    return {
        str(name): frame.index.get_level_values(level).to_series()
        for level, name in enumerate(frame.index.names)
        if name is not None and name not in frame.columns
    }


def _import(data: Any) -> list[pa.RecordBatch]:
    if isinstance(data, pa.RecordBatch):
        return [data]
    if isinstance(data, pa.Table):
        return table_batches(data)
    if isinstance(data, pa.RecordBatchReader):
        # A reader does not check its batches against its schema, and the C interface trusts it.
        return list(data) or [empty_batch(data.schema)]
    if hasattr(data, "iloc"):
        return arrow_batches({INPUT_IDS: data})
    if isinstance(data, pa.Array) or hasattr(data, "__arrow_c_array__"):
        arrays = [data if isinstance(data, pa.Array) else pa.array(data)]
    elif hasattr(data, "__arrow_c_stream__"):
        chunked = data if isinstance(data, pa.ChunkedArray) else pa.chunked_array(data)
        arrays = chunked.chunks or [pa.nulls(0, chunked.type)]
    else:
        streamed = huggingface.is_a(data, "IterableDataset")
        raise TypeError(
            f"cannot read a {type(data).__name__}; pass Arrow data, a dataset or a dict of columns"
            f"{', or use padwise.Stream' if streamed else ''}"
        )
    return [_as_batch(array) for array in arrays]


def _as_batch(array: pa.Array) -> pa.RecordBatch:
    """Returns a batch of the members of a struct array. Any other array becomes `input_ids`."""
    array.validate()
    if pa.types.is_struct(storage_type(array.type)):
        struct = storage_array(array)
        return pa.RecordBatch.from_arrays(struct.flatten(), [field.name for field in struct.type])
    return pa.RecordBatch.from_arrays([array], [INPUT_IDS])

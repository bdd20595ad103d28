"""Collates the batches of Ray Data."""

from typing import Any, Unpack

import pyarrow as pa
from ray.data.collate_fn import ArrowBatchCollateFn

from padwise._collate import collator
from padwise._collate.batch import Batch
from padwise._collate.options import Keywords
from padwise._data.cells import to_table
from padwise._util.pickling import Pickled, PublicObject

__all__ = ["Collator"]


class Collator(PublicObject, ArrowBatchCollateFn):  # type: ignore[misc]
    """A `collate_fn` for `iter_torch_batches`, to which Ray hands its batches as Arrow tables.

    Args:
        tokenizer: Gives the pad id, the sides to pad and truncate, and the length to truncate to.
        options: The options of `padwise.Collator`.

    Example:
        >>> import pyarrow as pa
        >>> collate = padwise.ray.Collator()  # for data.iter_torch_batches(collate_fn=collate)
        >>> collate(pa.table({"input_ids": [[5, 6], [7]]}))["input_ids"].tolist()
        [[5, 6], [7, 0]]
    """

    _pickled = Pickled("ray.collator", "tokenizer", "_collator")

    def __init__(self, tokenizer: Any = None, **options: Unpack[Keywords]) -> None:
        self.tokenizer = tokenizer
        self._collator = collator.Collator(tokenizer, **options)

    def __call__(self, batch: pa.Table) -> Batch:
        if not any(map(_is_ray_type, batch.schema.types)):
            return self._collator(batch)
        columns = {name: _as_lists(batch[name]) for name in batch.column_names}
        table = to_table(columns, objects := {})  # type: ignore[var-annotated]
        # A table keeps the notes of its columns, but cannot hold Python objects.
        return self._collator(
            columns if objects else table.replace_schema_metadata(batch.schema.metadata)
        )


def _is_ray_type(kind: pa.DataType) -> bool:
    return str(getattr(kind, "extension_name", "")).startswith("ray.")


def _as_lists(column: pa.ChunkedArray) -> Any:
    """Returns a column of one of Ray's own types in a form that `padwise.Collator` can read.

    Ray stores NumPy arrays in extension types that keep the shapes apart from the flat values.
    Columns of other types are returned unchanged.
    """
    if not _is_ray_type(column.type):
        return column
    shape = getattr(column.type, "shape", None)
    if shape is None:
        return column.to_pylist()  # The column holds pickled objects.
    if len(shape) != 1:
        return [row for chunk in column.chunks for row in chunk.to_numpy(zero_copy_only=False)]
    flat = pa.chunked_array([chunk.storage for chunk in column.chunks], column.type.storage_type)
    return flat.flatten()[0] if shape[0] is None else flat

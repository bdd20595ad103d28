"""Columns that only some of the joined sources have, but whose values the others imply.

In a source without a mask of targets, such as `assistant_masks`, every token is a target. So plain
text can be mixed with chats. In a source without `seq_lengths`, each row is one document.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from padwise._schema.names import INPUT_IDS, SEQ_LENGTHS, TARGET_MASKS
from padwise._schema.types import Leaf, list_lengths, offsets_of
from padwise._util import Integers


def ids_that_imply(name: str) -> str | None:
    """Returns the name of the ids whose lengths imply the column `name`, or None if none do."""
    if name == SEQ_LENGTHS:
        return INPUT_IDS
    mask = next(filter(name.endswith, TARGET_MASKS), None)
    return mask and name.removesuffix(mask) + INPUT_IDS


def implied_fields(schema: pa.Schema, fields: Iterable[pa.Field]) -> list[pa.Field]:
    """Returns those of `fields` that `schema` lacks, though it has the ids that imply them."""

    def is_implied(field: pa.Field) -> bool:
        ids = ids_that_imply(field.name)
        if ids is None or schema.get_field_index(ids) < 0:
            return False
        if schema.get_all_field_indices(field.name):
            return False
        leaf = Leaf.of((field.name,), field.type)
        is_plain = leaf.is_numeric and leaf.sizes == (None,) and leaf.values != pa.null()
        return is_plain and Leaf.of((ids,), schema.field(ids).type).depth == 1

    return list(filter(is_implied, fields))


def with_implied(batch: pa.RecordBatch, fields: Iterable[pa.Field]) -> pa.RecordBatch:
    """Returns `batch` with a column for each of the `implied_fields`."""
    for field in implied_fields(batch.schema, fields):
        lengths = list_lengths(batch[ids_that_imply(field.name)])
        batch = batch.append_column(field.name, implied_column(field, lengths))
    return batch


def implied_column(field: pa.Field, lengths: Integers) -> pa.Array:
    """Returns the values of `field` for ids that have `lengths`."""
    if field.name == SEQ_LENGTHS:
        documents = offsets_of(lengths > 0)
        return pa.LargeListArray.from_arrays(documents, pa.array(lengths[lengths > 0], pa.int32()))
    # The lists of ones overlap in memory, so they take room for rows and not for tokens.
    ones = pa.array(np.ones(lengths.max(initial=0), np.uint8))
    values = ones.cast(Leaf.of((field.name,), field.type).values)
    return pa.LargeListViewArray.from_arrays(np.zeros_like(lengths), lengths, values)

"""Masks of targets, such as `assistant_masks`, that only some of the joined sources have.

In the other sources, every token is a target. So plain text can be mixed with chats.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from padwise._schema.names import INPUT_IDS, TARGET_MASKS
from padwise._schema.types import Leaf, list_lengths
from padwise._util import Integers


def ids_of_mask(name: str) -> str | None:
    """Returns the name of the ids that `name` masks, or None if it names no mask of targets."""
    known = next(filter(name.endswith, TARGET_MASKS), None)
    return known and name.removesuffix(known) + INPUT_IDS


def missing_masks(schema: pa.Schema, fields: Iterable[pa.Field]) -> list[pa.Field]:
    """Returns the masks among `fields` that `schema` lacks, though it has their ids."""

    def is_missing(field: pa.Field) -> bool:
        ids = ids_of_mask(field.name)
        if ids is None or schema.get_field_index(ids) < 0:
            return False
        if schema.get_all_field_indices(field.name):
            return False
        mask = Leaf.of((field.name,), field.type)
        is_plain = mask.is_numeric and mask.sizes == (None,) and mask.values != pa.null()
        return is_plain and Leaf.of((ids,), schema.field(ids).type).depth == 1

    return list(filter(is_missing, fields))


def with_masks(batch: pa.RecordBatch, fields: Iterable[pa.Field]) -> pa.RecordBatch:
    """Returns `batch` with a mask of ones for each of the `missing_masks`."""
    for field in missing_masks(batch.schema, fields):
        ones = all_ones(list_lengths(batch[ids_of_mask(field.name)]), field)
        batch = batch.append_column(field.name, ones)
    return batch


def all_ones(lengths: Integers, like: pa.Field) -> pa.Array:
    """Returns lists of ones. They overlap in memory, so they take room for rows and not tokens."""
    ones = pa.array(np.ones(lengths.max(initial=0), np.uint8))
    values = ones.cast(Leaf.of((like.name,), like.type).values)
    return pa.LargeListViewArray.from_arrays(np.zeros_like(lengths), lengths, values)

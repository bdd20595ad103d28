"""Finds the padding of rows that a tokenizer has padded, going by their stored mask."""

import numpy as np

from padwise._data.project import with_columns
from padwise._data.targets import count_targets
from padwise._data.view import CACHED_BATCH_BYTES, View
from padwise._schema.names import ATTENTION_MASK
from padwise._schema.roles import Column, Columns
from padwise._util import Integers

_ROWS_SAMPLED = 256


def stored_mask(columns: Columns, ids: Column) -> Column | None:
    """Returns the attention mask of the token column `ids`, if both are plain lists."""
    own = (
        column
        for column in columns.values()
        if (column.ids, column.companion) == (ids.key, ATTENTION_MASK)
    )
    mask = next(own, columns.get(ids.companion_key(ATTENTION_MASK)))
    if mask is None or ids.role != "tokens" or not mask.leaf.is_numeric:
        return None
    return mask if len(mask.key) == mask.leaf.depth == ids.leaf.depth == 1 else None


def real_lengths(view: View, ids: Column) -> Integers:
    """Returns the length of each row of `ids`, without the padding that its mask shows."""
    lengths, mask = view.lengths(ids.leaf), stored_mask(view.columns, ids)
    if mask is None:
        return lengths
    batches = with_columns(view, [mask.name]).batches(CACHED_BATCH_BYTES)
    real = np.concatenate([count_targets(batch, [mask]) for batch in batches])
    return np.where(view.lengths(mask.leaf) == lengths, real, lengths)


def seems_padded(view: View, ids: Column) -> bool:
    """Returns whether a sample of the rows holds padding. Where any row has some, most do."""
    if stored_mask(view.columns, ids) is None:
        return False
    sample = view.select(range(0, len(view), len(view) // _ROWS_SAMPLED | 1))
    return bool((real_lengths(sample, ids) < sample.lengths(ids.leaf)).any())

"""Converts padded tensors back to Arrow lists."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from padwise._data.cells import to_numpy
from padwise._schema.types import lists_of, rows_of


def unpad(values: Any, mask: Any) -> pa.Array:
    """Returns a list for each row, with the entries of `values` where `mask` is not 0.

    Args:
        values: A tensor or an array of shape `[B, L, ...]`. Further axes become fixed-size lists.
        mask: A tensor or an array of shape `[B, L]`, such as `batch["attention_mask"]`.

    Example:
        >>> batch = padwise.pad_batch({"input_ids": [[5, 6, 7], [8]]})
        >>> padwise.unpad(batch["input_ids"] * 2, batch["attention_mask"]).to_pylist()
        [[10, 12, 14], [16]]
    """
    kept = _numbers(mask, "mask") != 0
    values = values if hasattr(values, "detach") else _numbers(values, "values")
    if kept.ndim != 2 or tuple(values.shape[:2]) != kept.shape:
        raise ValueError(
            f"values of shape {list(values.shape)} do not fit a mask of shape {list(kept.shape)}; "
            "they must be [B, L, ...] and [B, L]"
        )
    # A tensor is indexed on its own device, so that no padding is copied from there.
    chosen = values[np.nonzero(kept)]
    return lists_of(rows_of(_numbers(chosen, "values")), kept.sum(axis=1))


def _numbers(value: Any, name: str) -> NDArray[Any]:
    array = to_numpy(value)
    if array.dtype.kind not in "iufb":
        found = f"{type(value).__name__} of {array.dtype}"
        raise TypeError(f"{name} must be a tensor or an array of numbers, not {found}")
    return array

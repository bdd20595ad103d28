"""Turns what a function of a batch returned into Arrow columns, a value for each row."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from padwise._collate._collator import Collator
from padwise._collate._options import setting
from padwise._collate._unpad import lists_of, rows_of, unpad
from padwise._data._cells import to_numpy
from padwise._data.views import View
from padwise._schema import _roles
from padwise._schema._columns import ATTENTION_MASK, SEQ_LENGTHS
from padwise._util import Integers
from padwise._util._cached import cached_property

Unpad = Callable[[Any], pa.Array]


class Outputs:
    """Every batch must give the columns of the first."""

    def __init__(self, view: View, collate_fn: object, per_token: Sequence[str]) -> None:
        self._view, self._per_token = view, per_token
        self._collator = collate_fn if isinstance(collate_fn, Collator) else None
        self._first: dict[str, pa.DataType] | None = None

    def reader(self, batch: Any, positions: range) -> Callable[[Any], pa.RecordBatch]:
        """Made before the function sees `batch`, since it may take the mask out."""
        return functools.partial(
            self._read,
            len(positions),
            self._unpadding(batch, positions) if self._per_token else None,
        )

    def _read(self, rows: int, unpadded: Unpad | None, result: Any) -> pa.RecordBatch:
        if not isinstance(result, Mapping):
            raise TypeError(
                "the function must return a mapping of names to tensors, such as "
                f"{{'logits': logits}}, not a {type(result).__name__}"
            )
        if not result:
            raise ValueError("the function returned no outputs")
        if missing := [name for name in self._per_token if name not in result]:
            raise ValueError(f"per_token names {missing[0]!r}, but the outputs are {list(result)}")
        columns = {}
        for name, value in result.items():
            if name in self._view.fields:
                raise ValueError(f"the data has a column {name!r}; give that output another name")
            try:
                columns[name] = _column(value, rows, unpadded if name in self._per_token else None)
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"output {name!r}: {error}") from None
        self._check_like_first({name: column.type for name, column in columns.items()})
        return pa.record_batch(columns)

    def _check_like_first(self, types: dict[str, pa.DataType]) -> None:
        first = self._first = self._first or types
        if first.keys() != types.keys():
            raise ValueError(f"the outputs were {list(first)}, and are now {list(types)}")
        for name, type in types.items():
            if type != first[name]:
                raise ValueError(
                    f"output {name!r} had rows of {first[name]}, and now of {type}; "
                    "if it has a value for each token, name it in per_token"
                )

    def _unpadding(self, batch: Any, positions: range) -> Unpad:
        for name in self._mask_names if isinstance(batch, Mapping) else ():
            if name in batch:
                return functools.partial(unpad, mask=to_numpy(batch[name]).copy())
        if self._collator is None:
            raise ValueError(
                f"per_token needs a mask, but the batch has no {ATTENTION_MASK!r}; have the "
                "function return padwise.unpad(values, mask), and leave per_token out"
            )
        options = self._collator._options
        is_left = options.padding_side == "left" and SEQ_LENGTHS not in self._view.fields
        lengths = self._lengths[positions.start : positions.stop]
        width = batch[self._main.key[-1]].shape[1]
        if options.padding_free:
            return functools.partial(_split, lengths=lengths, width=width)
        places = np.arange(width)
        return functools.partial(
            unpad, mask=(places[::-1] if is_left else places) < lengths[:, None]
        )

    @cached_property
    def _main(self) -> _roles.Column:
        if self._collator is None:
            return _roles.main_column(self._view.columns)
        return self._collator._main_column(self._view, self._collator._recipe(self._view))

    @cached_property
    def _mask_names(self) -> list[str]:
        """Those that the mask of the main column may have."""
        renamed = self._collator and setting(self._collator._options.mask_names, self._main, None)
        return [name for name in (renamed, self._main.mask, ATTENTION_MASK) if name]

    @cached_property
    def _lengths(self) -> Integers:
        """What truncation leaves of each row."""
        assert self._collator is not None
        [cost] = self._collator._costs(self._view, None)
        return np.minimum(self._view.token_counts(self._main), cost.widths)


def _split(values: Any, lengths: Integers, width: int) -> pa.Array:
    """The rows of a padding-free batch, which lie end to end in one."""
    return lists_of(unpad(values, np.arange(width)[None] < lengths.sum()).flatten(), lengths)


def _column(value: Any, rows: int, unpadded: Unpad | None) -> pa.Array:
    if isinstance(value, pa.Array):
        column = value
    elif not hasattr(value, "shape"):
        raise TypeError(f"a {type(value).__name__} is no tensor")
    elif unpadded is not None:
        column = unpadded(value)
    elif not value.shape:
        raise ValueError("it is one number for the batch, and not one for each row")
    else:
        column = rows_of(to_numpy(value).copy())  # The function may fill the same tensor again.
    if len(column) != rows:
        raise ValueError(f"it has {len(column)} rows, but the batch has {rows}")
    return column

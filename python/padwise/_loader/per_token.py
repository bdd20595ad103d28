"""Decides which places of a per-token output of `infer` are padding."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from padwise._collate.collator import Collator, is_multi_hot
from padwise._collate.options import setting
from padwise._collate.unpad import unpad
from padwise._data.cells import to_numpy
from padwise._data.view import View
from padwise._schema.names import ATTENTION_MASK, IGNORED_LABEL, USE_CACHE, is_named_as_labels
from padwise._schema.roles import Column, main_column
from padwise._schema.types import lists_of
from padwise._util import Integers, arguments
from padwise._util.cached import cached_property

#: Takes an output of shape `[B, L, ...]`, and returns a list for each row.
Unpad = Callable[[Any], pa.Array]


class Unpadding:
    """Finds the mask of each output in `per_token`: the one that it names, or that of the main ids.

    An output could also belong to any other padded column of its width, such as the `labels` of a
    translation. It is refused unless some batch so far has had another width for each of those.
    """

    def __init__(
        self, view: View, collate_fn: object, per_token: str | Iterable[str] | Mapping[str, str]
    ) -> None:
        self._view = view
        self._collator = collate_fn if isinstance(collate_fn, Collator) else None
        self._outputs = arguments.column_names("per_token", per_token)
        self._masks = per_token if isinstance(per_token, Mapping) else {}

    def of(self, batch: Any, positions: Integers) -> dict[str, Unpad]:
        """Returns, for each output, the function that removes the padding of `batch` from it."""
        unpads = {output: _by_mask(batch, mask) for output, mask in self._masks.items()}
        if unnamed := [output for output in self._outputs if output not in unpads]:
            unpads |= dict.fromkeys(unnamed, self._by_main_column(batch, positions))
            self._refuse_rivals(batch, unnamed[0])
        return unpads

    def _by_main_column(self, batch: Any, positions: Integers) -> Unpad:
        """Uses the mask of the main column if the batch has one, and else the rows' lengths."""
        for name in self._mask_names(self._main) if isinstance(batch, Mapping) else ():
            if name in batch:
                return _by_mask(batch, name)
        if self._collator is None:
            raise ValueError(
                f"per_token needs a mask, but the batch has no {ATTENTION_MASK!r}; have the "
                "function return padwise.unpad(values, mask), and leave per_token out"
            )
        options = self._collator._recipe(self._view).options
        lengths, width = self._lengths[positions], batch[self._main.key[-1]].shape[1]
        if options.padding_free:
            return functools.partial(_split, lengths=lengths, width=width)
        is_left = options.padding_side == "left" and USE_CACHE not in batch  # Packs pad the right.
        indices = np.arange(width)
        return functools.partial(
            unpad, mask=(indices[::-1] if is_left else indices) < lengths[:, None]
        )

    def _refuse_rivals(self, batch: Mapping[str, Any], output: str) -> None:
        """Raises if another padded column has had the main one's width in every batch so far."""

        def grid(column: Column) -> object:
            return tuple(getattr(batch.get(column.key[-1]), "shape", ()))[:2]

        self._rivals = [rival for rival in self._rivals if grid(rival) == grid(self._main) != ()]
        if self._rivals:
            rival = self._rivals[0]
            own = next(
                (name for name in self._mask_names(rival)[:-1] if name in batch), rival.key[-1]
            )
            raise ValueError(
                f"output {output!r} may have a value for each token of {self._main.name!r} or of "
                f"{rival.name!r}, which are padded to one width; say which, as in "
                f"per_token={{{output!r}: {ATTENTION_MASK!r}}} or {{{output!r}: {own!r}}}"
            )

    @cached_property
    def _rivals(self) -> list[Column]:
        """The other padded columns, unless they have the lengths of the main one in every row."""
        view, main = self._view, self._main
        columns = self._collator and self._collator._recipe(view).columns
        return [
            column
            for column in columns or view.columns.values()
            if column.role in ("tokens", "labels", "values", "features")
            and column.leaf.depth - len(column.features) == 1
            and not is_multi_hot(view, column)
            and not np.array_equal(view.lengths(column.leaf), view.lengths(main.leaf))
        ]

    @cached_property
    def _main(self) -> Column:
        if self._collator is None:
            return main_column(self._view.columns)
        return self._collator._main_column(self._view, self._collator._recipe(self._view))

    def _mask_names(self, column: Column) -> list[str]:
        """Returns the names that the mask of `column` may have. The last is `attention_mask`."""
        renamed = self._collator and setting(self._collator._options.mask_names, column, None)
        return [name for name in (renamed, column.mask, ATTENTION_MASK) if name]

    @cached_property
    def _lengths(self) -> Integers:
        """The length of each row after truncation."""
        assert self._collator is not None
        [cost] = self._collator._costs(self._view, None)
        return np.minimum(self._view.token_counts(self._main), cost.widths)


def _by_mask(batch: Any, name: str) -> Unpad:
    """Copies the mask `name` of `batch`. Labels serve as a mask that is 0 where they are -100."""
    if not isinstance(batch, Mapping) or name not in batch:
        keys = list(batch) if isinstance(batch, Mapping) else []
        raise ValueError(f"per_token names the mask {name!r}, but the batch has {keys}")
    mask = to_numpy(batch[name]) != (IGNORED_LABEL if is_named_as_labels(name) else 0)
    return functools.partial(unpad, mask=mask)


def _split(values: Any, lengths: Integers, width: int) -> pa.Array:
    """Returns a list for each row of a padding-free batch, whose rows lie end to end."""
    return lists_of(unpad(values, np.arange(width)[None] < lengths.sum()).flatten(), lengths)

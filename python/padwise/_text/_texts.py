"""Columns of strings, or of lists of them, as flat rows, and the results in that shape again."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from padwise._errors import DataError, RowError
from padwise._schema import _types
from padwise._util import Integers


def require_text(name: str, type: pa.DataType) -> None:
    leaf = _types.Leaf.of((name,), type)
    if leaf.kind != "text" and not pa.types.is_null(leaf.values):
        is_chat = leaf.depth and pa.types.is_struct(leaf.values)
        advice = "for messages, use tokenize_chat" if is_chat else "cast it to strings first"
        raise DataError(f"column {name!r} holds {type}, not text; {advice}")


class Flattened:
    """A plain text beside a list of texts is repeated for each of them."""

    def __init__(self, names: Sequence[str], columns: Sequence[pa.Array]) -> None:
        self._names, self.columns = names, list(map(_types.storage_array, columns))
        #: For each level of lists, from the outermost, their offsets.
        self._levels: list[Integers] = []
        self._require_no_nulls()
        while lists := [it for it in self.columns if _types.is_list(it.type)]:
            lengths = _types.list_lengths(lists[0])
            for row in np.flatnonzero(lengths != _types.list_lengths(lists[-1]))[:1]:
                raise self.error(1, row, f"its list is not as long as that in {names[0]!r}")
            self._levels.append(np.concatenate([[0], np.cumsum(lengths)]))
            parents = np.repeat(np.arange(len(lengths)), lengths)
            self.columns = [
                it.flatten() if _types.is_list(it.type) else it.take(parents) for it in self.columns
            ]
            self._require_no_nulls()
        # Only a column without rows can still be of the null type.
        self.columns = [it if len(it) else pa.array([], pa.string()) for it in self.columns]

    def _require_no_nulls(self) -> None:
        for number, column in enumerate(self.columns):
            if column.null_count:
                first = column.is_null().index(True).as_py()
                raise self.error(
                    number, first, "the text is null; leave such rows out, or fill them"
                )

    def error(self, column: int | None, index: int, problem: str) -> RowError:
        """About the row that holds the flat text `index`."""
        for offsets in reversed(self._levels):
            index = int(np.searchsorted(offsets, index, "right")) - 1
        return RowError(None if column is None else self._names[column], int(index), problem)

    def nested(self, values: pa.Array) -> pa.Array:
        for offsets in reversed(self._levels):
            values = _types.list_array(pa.list_(values.type), offsets, values)
        return values

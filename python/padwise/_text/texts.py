"""The inputs and outputs that the engine and the user's tokenizer have in common.

Both take flat arrays of strings, so this module also flattens nested lists of texts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from padwise._errors import DataError, RowError
from padwise._files import read_option
from padwise._schema.types import Leaf, is_list, list_array, list_lengths, offsets_of, storage_array
from padwise._util import Integers
from padwise._util.pickling import Picklable, Pickled

#: Where an assistant's turns start and end, in characters.
Spans = list[tuple[int, int]]


@dataclass(frozen=True)
class EncodeOptions(Picklable):
    """The settings for encoding. The fields match `Options` in rust/text/src/engine.rs."""

    _pickled = Pickled(
        "encode options", "add_special_tokens", "split_special_tokens", "truncation", "end_of_text"
    )

    add_special_tokens: bool
    split_special_tokens: bool
    #: The truncation settings, in the format of `tokenizers.Tokenizer.truncation`.
    truncation: dict[str, Any] | None = None
    #: The token that ends a completion. If it is set, `Texts.second` holds completions rather than
    #: the second halves of pairs.
    end_of_text: str | None = None


@dataclass(frozen=True)
class Texts:
    """Rows to encode: single texts, pairs of texts, or rendered chats. No text is null."""

    first: pa.Array
    #: The second text of each pair, or the completion of each prompt.
    second: pa.Array | None = None
    #: For rendered chats, the spans of the assistant's turns in each row.
    spans: Sequence[Spans] | None = None

    @classmethod
    def of(cls, texts: Sequence[str], spans: Sequence[Spans] | None = None) -> Self:
        return cls(pa.array(texts, pa.large_string()), spans=spans)

    def __len__(self) -> int:
        return len(self.first)

    @property
    def has_marks(self) -> bool:
        """Whether encoding these rows gives `Encoded.marks` as well as ids."""
        return self.second is not None or self.spans is not None

    @property
    def nbytes(self) -> int:
        return int(self.first.nbytes + (0 if self.second is None else self.second.nbytes))

    def take(self, rows: Sequence[int], characters: int | None = None) -> "Texts":
        """Returns the given rows. With `characters`, each text is cut to that many characters."""

        def take(texts: pa.Array) -> pa.Array:
            taken = texts.take(pa.array(rows, pa.int64()))
            return taken if characters is None else pc.utf8_slice_codeunits(taken, 0, characters)

        second = None if self.second is None else take(self.second)
        return Texts(take(self.first), second, self.spans and [self.spans[row] for row in rows])


class Encoded(NamedTuple):
    ids: pa.ListArray
    #: One value per token: type ids for pairs, and the target mask for completions and chats.
    #: Single texts have None.
    marks: pa.ListArray | None

    def row(self, row: int) -> list[list[int]]:
        return [lists[row].as_py() for lists in self if lists is not None]

    def replace(self, rows: Sequence[int], others: "Encoded") -> "Encoded":
        """Returns a copy in which row `rows[i]` is replaced by row `i` of `others`."""
        order = np.arange(len(self.ids))
        order[rows] = len(order) + np.arange(len(rows))
        ids = pa.concat_arrays([self.ids, others.ids]).take(order)
        if self.marks is None:
            return Encoded(ids, None)
        return Encoded(ids, pa.concat_arrays([self.marks, others.marks]).take(order))


def require_text(name: str, type: pa.DataType) -> None:
    """Raises a `DataError` unless the column's type is text, null, or lists of either."""
    leaf = Leaf.of((name,), type)
    if leaf.kind != "text" and not pa.types.is_null(leaf.values):
        is_chat = leaf.depth and pa.types.is_struct(leaf.values)
        as_text = read_option(column_types={name: "string"})
        advice = f"cast it to strings first or, from CSV, read it with {as_text}"
        advice = "for messages, use tokenize_chat" if is_chat else advice
        raise DataError(f"column {name!r} holds {type}, not text; {advice}")


class Flattened:
    """One or two columns of texts, flattened out of any lists that hold them.

    A plain text beside a list of texts is repeated for each item of the list. For example, "q"
    beside ["a", "b"] gives the pairs ("q", "a") and ("q", "b").
    """

    def __init__(self, names: Sequence[str], columns: Sequence[pa.Array]) -> None:
        self._names, self.columns = names, list(map(storage_array, columns))
        #: The offsets of each level of lists that was flattened, outermost first.
        self._levels: list[Integers] = []
        self._require_no_nulls()
        while lists := [column for column in self.columns if is_list(column.type)]:
            lengths = list_lengths(lists[0])
            for row in np.flatnonzero(lengths != list_lengths(lists[-1]))[:1]:
                raise self.error(1, row, f"its list is not as long as that in {names[0]!r}")
            self._levels.append(offsets_of(lengths))
            parents = np.repeat(np.arange(len(lengths)), lengths)
            self.columns = [
                column.flatten() if is_list(column.type) else column.take(parents)
                for column in self.columns
            ]
            self._require_no_nulls()
        # Only a column without rows can still be of the null type.
        self.columns = [
            column if len(column) else pa.array([], pa.string()) for column in self.columns
        ]

    def _require_no_nulls(self) -> None:
        for number, column in enumerate(self.columns):
            if column.null_count:
                first = column.is_null().index(True).as_py()
                raise self.error(
                    number, first, "the text is null; leave such rows out, or fill them"
                )

    def error(self, column: int | None, index: int, problem: str) -> RowError:
        """Returns a `RowError` for the original row that holds the flattened text at `index`."""
        for offsets in reversed(self._levels):
            index = int(np.searchsorted(offsets, index, "right")) - 1
        return RowError(None if column is None else self._names[column], int(index), problem)

    def nested(self, values: pa.Array) -> pa.Array:
        """Puts `values`, one for each flattened text, back into the lists that held the texts."""
        for offsets in reversed(self._levels):
            values = list_array(pa.list_(values.type), offsets, values)
        return values


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the longest common prefix of two texts, or lists of ids."""
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))

"""What the engine and the user's tokenizer take and give, and how nested texts get that form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from padwise._errors import DataError, RowError
from padwise._schema.types import Leaf, is_list, list_array, list_lengths, storage_array
from padwise._util import Integers
from padwise._util.pickling import Picklable, Pickled

#: Where an assistant's turns start and end, in characters.
Spans = list[tuple[int, int]]


@dataclass(frozen=True)
class EncodeOptions(Picklable):
    """`Options` in rust/text/src/engine.rs."""

    _pickled = Pickled(
        "encode options", "add_special_tokens", "split_special_tokens", "truncation", "end_of_text"
    )

    add_special_tokens: bool
    split_special_tokens: bool
    #: As `tokenizers.Tokenizer.truncation` has it.
    truncation: dict[str, Any] | None = None
    #: With it, the second texts are completions.
    end_of_text: str | None = None


@dataclass(frozen=True)
class Texts:
    """Texts, pairs of them, or rendered chats. None is null."""

    first: pa.Array
    second: pa.Array | None = None
    spans: Sequence[Spans] | None = None

    @classmethod
    def of(cls, texts: Sequence[str]) -> Self:
        return cls(pa.array(texts, pa.large_string()))

    def __len__(self) -> int:
        return len(self.first)

    @property
    def has_marks(self) -> bool:
        return self.second is not None or self.spans is not None

    @property
    def nbytes(self) -> int:
        return int(self.first.nbytes + (0 if self.second is None else self.second.nbytes))

    def take(self, rows: Sequence[int], characters: int | None = None) -> "Texts":
        """With `characters`, only the start of each text."""

        def take(texts: pa.Array) -> pa.Array:
            taken = texts.take(pa.array(rows, pa.int64()))
            return taken if characters is None else pc.utf8_slice_codeunits(taken, 0, characters)

        second = None if self.second is None else take(self.second)
        return Texts(take(self.first), second, self.spans and [self.spans[row] for row in rows])


class Encoded(NamedTuple):
    ids: pa.ListArray
    #: Type ids for pairs, and the mask of the targets for completions and chats.
    marks: pa.ListArray | None

    def row(self, row: int) -> list[list[int]]:
        return [lists[row].as_py() for lists in self if lists is not None]

    def replace(self, rows: Sequence[int], others: "Encoded") -> "Encoded":
        order = np.arange(len(self.ids))
        order[rows] = len(order) + np.arange(len(rows))
        ids = pa.concat_arrays([self.ids, others.ids]).take(order)
        if self.marks is None:
            return Encoded(ids, None)
        return Encoded(ids, pa.concat_arrays([self.marks, others.marks]).take(order))


def require_text(name: str, type: pa.DataType) -> None:
    leaf = Leaf.of((name,), type)
    if leaf.kind != "text" and not pa.types.is_null(leaf.values):
        is_chat = leaf.depth and pa.types.is_struct(leaf.values)
        advice = "for messages, use tokenize_chat" if is_chat else "cast it to strings first"
        raise DataError(f"column {name!r} holds {type}, not text; {advice}")


class Flattened:
    """A plain text beside a list of texts is repeated for each of them."""

    def __init__(self, names: Sequence[str], columns: Sequence[pa.Array]) -> None:
        self._names, self.columns = names, list(map(storage_array, columns))
        #: For each level of lists, from the outermost, their offsets.
        self._levels: list[Integers] = []
        self._require_no_nulls()
        while lists := [it for it in self.columns if is_list(it.type)]:
            lengths = list_lengths(lists[0])
            for row in np.flatnonzero(lengths != list_lengths(lists[-1]))[:1]:
                raise self.error(1, row, f"its list is not as long as that in {names[0]!r}")
            self._levels.append(np.concatenate([[0], np.cumsum(lengths)]))
            parents = np.repeat(np.arange(len(lengths)), lengths)
            self.columns = [
                it.flatten() if is_list(it.type) else it.take(parents) for it in self.columns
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
            values = list_array(pa.list_(values.type), offsets, values)
        return values

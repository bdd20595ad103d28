"""What both encoders, the engine and the user's tokenizer, take and give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

#: Where an assistant's turns start and end, in characters.
Spans = list[tuple[int, int]]


@dataclass(frozen=True)
class Options:
    """`Options` in rust/text/src/engine.rs."""

    add_special_tokens: bool
    split_special_tokens: bool
    #: As `tokenizers.Tokenizer.truncation` has it.
    truncation: dict[str, Any] | None = None
    #: With it, the second texts are completions.
    end_of_text: str | None = None


@dataclass(frozen=True)
class Rows:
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

    def take(self, rows: Sequence[int], characters: int | None = None) -> "Rows":
        """With `characters`, only the start of each text."""

        def take(texts: pa.Array) -> pa.Array:
            taken = texts.take(pa.array(rows, pa.int64()))
            return taken if characters is None else pc.utf8_slice_codeunits(taken, 0, characters)

        second = None if self.second is None else take(self.second)
        return Rows(take(self.first), second, self.spans and [self.spans[row] for row in rows])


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

"""Encodes rows that are split into words already, and gives each word's label to a token.

A tokenizer encodes each such word by itself. So the engine encodes the distinct words of a piece,
and the rows are put together from their ids.
"""

import numpy as np
import pyarrow as pa

from padwise._errors import DataError, RowError
from padwise._schema.names import IGNORED_LABEL, NO_WORD
from padwise._schema.types import Leaf, list_lengths, offsets_of, storage_array
from padwise._text.encoder import Encoder
from padwise._text.engine import Engine
from padwise._text.frame import Frame, Framing, unframed
from padwise._text.texts import EncodeOptions, Flattened, Texts, require_text
from padwise._text.tokenizer import Tokenizer
from padwise._util.messages import option

_INT32 = np.iinfo(np.int32)


def require_words(name: str, type: pa.DataType) -> None:
    require_text(name, type)
    if Leaf.of((name,), type).depth != 1 and type != pa.null():
        flag = option("is_split_into_words", "--is-split-into-words")
        raise DataError(
            f"column {name!r} holds {type}, but {flag} needs one list of words in each row; leave "
            "that out, or make such lists with map_batches"
        )


def require_labels(name: str, type: pa.DataType) -> None:
    leaf = Leaf.of((name,), type)
    if leaf.depth == 1 and leaf.kind == "text":
        raise DataError(
            f"column {name!r} holds the names of labels, and a model needs numbers; call "
            f"Dataset.class_encode_column({name!r}) first"
        )
    if (leaf.depth, leaf.kind) != (1, "int") and type != pa.null():
        raise DataError(f"column {name!r} holds {type}, not a list with an integer for each word")


class WordEncoder:
    """Encodes the lists of words of one run. It may be called from several threads."""

    def __init__(self, tokenizer: Tokenizer, engine: Engine, options: EncodeOptions) -> None:
        self._tokenizer, self._engine, self._options = tokenizer, engine, options
        self._encoder = Encoder(tokenizer, engine, unframed(options))
        #: The special tokens around a row, or None if the tokenizer has to encode whole rows.
        self.frame = None if engine.refusal else self._probed_frame()

    def _probed_frame(self) -> Frame | None:
        tokenizer, adds = self._tokenizer, self._options.add_special_tokens
        [inner], [whole] = (tokenizer.call_on_words([["a"]], own, None) for own in (False, adds))
        return Frame.around(inner.ids, whole.ids)

    def encode(self, name: str, rows: pa.Array) -> tuple[pa.Array, pa.Array]:
        """Returns the ids of each row, and the number of the word that each id belongs to."""
        flat, counts = Flattened([name], [rows]), list_lengths(rows)
        if self.frame is None or not len(rows):
            return self._by_tokenizer(rows.to_pylist())
        words = flat.columns[0].dictionary_encode()
        try:
            distinct = self._encoder.encode(Texts(words.dictionary)).ids
        except RowError as error:
            index = words.indices.index(error.row).as_py()
            raise flat.error(0, index, error.problem) from None
        pieces = distinct.take(words.indices)
        ends, sizes = np.cumsum(counts), list_lengths(pieces)
        numbers = (np.arange(len(sizes)) - np.repeat(ends - counts, counts)).astype(np.int32)
        lengths = np.diff(offsets_of(sizes)[ends], prepend=0)
        framing = Framing(lengths, self.frame, self._options.truncation)
        ids = framing.apply(pieces.flatten().to_numpy(), *self.frame)
        word_ids = framing.apply(np.repeat(numbers, sizes), NO_WORD, NO_WORD)
        return framing.lists(ids), framing.lists(word_ids)

    def _by_tokenizer(self, rows: list[list[str]]) -> tuple[pa.Array, pa.Array]:
        adds, truncation = self._options.add_special_tokens, self._options.truncation
        encodings = self._tokenizer.call_on_words(rows, adds, truncation) if rows else []
        word_ids = [
            [NO_WORD if word is None else word for word in encoding.word_ids]
            for encoding in encodings
        ]
        return (
            pa.array([encoding.ids for encoding in encodings], pa.list_(self._engine.id_type)),
            pa.array(word_ids, pa.list_(pa.int32())),
        )


def token_labels(name: str, labels: pa.Array, words: pa.Array, word_ids: pa.Array) -> pa.Array:
    """Returns each word's label on its first token, and -100 on all other tokens."""
    counts, needed = list_lengths(labels), list_lengths(words)
    for row in np.flatnonzero(counts != needed)[:1]:
        problem = f"it has {counts[row]} labels for {needed[row]} words; mend it, or leave it out"
        raise RowError(name, int(row), problem)
    given = storage_array(labels).flatten() if counts.any() else pa.array([], pa.int32())
    # A null becomes NaN, which fails this comparison too.
    values = given.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    for index in np.flatnonzero(~(np.abs(values) <= _INT32.max))[:1]:
        row = np.searchsorted(np.cumsum(counts), index, "right")
        problem = f"a label is null or too large; write {IGNORED_LABEL} for a word without one"
        raise RowError(name, int(row), problem)
    lengths, numbers = list_lengths(word_ids), word_ids.flatten().to_numpy()
    # The numbers run on through all rows, so that a row's first word differs from the one before.
    through = np.where(
        numbers == NO_WORD, -1, numbers + np.repeat(counts.cumsum() - counts, lengths)
    )
    is_first = (numbers != NO_WORD) & (through != np.concatenate([[-1], through[:-1]]))
    result = np.full(len(numbers), IGNORED_LABEL, np.int32)
    result[is_first] = values[through[is_first]]
    return pa.ListArray.from_arrays(word_ids.offsets, pa.array(result))

"""Encodes rows with the native engine, and checks a sample against the user's tokenizer.

The tokenizer also encodes the doubtful rows, which are those for which the engine cannot be sure of
giving the same ids.
"""

import random

from padwise._errors import WrongSoFar
from padwise._text import reference
from padwise._text.engine import NO_ENGINE, Engine
from padwise._text.texts import Encoded, EncodeOptions, Texts
from padwise._text.tokenizer import Tokenizer
from padwise._util.messages import warn

# The check covers 32 rows at the start, then one row for every 512 KiB of text, and only the start
# of each row. The tokenizer is up to 50 times slower than the engine, and only one thread can call
# it. So once it has agreed on 128 rows, the sample thins out to one row for every 8 MiB.
_ROWS_CHECKED_FIRST = 32
_BYTES_A_CHECKED_ROW = 2**19
_ROWS_CHECKED_DENSELY, _THINNING = 128, 16
_CHARACTERS_CHECKED = 1024


class EngineDiffers(WrongSoFar):
    """Raised when the engine and the tokenizer give different ids for a sampled row.

    From then on the engine is not used, and the tokenizer encodes every row.
    """

    def too_late(self) -> WrongSoFar:
        """Returns the error to show to a user who has already been handed rows."""
        return WrongSoFar(
            f"padwise's engine cannot stand in for this tokenizer: {self}. The rows that the "
            "stream has handed out may be wrong too. Discard them, and start again with the "
            f"environment variable {NO_ENGINE}=1, which has the tokenizer itself encode every row"
        )


class Encoder:
    """Encodes the rows of one tokenizing run. It may be called from several threads."""

    def __init__(self, tokenizer: Tokenizer, engine: Engine, options: EncodeOptions) -> None:
        self._tokenizer, self._engine, self._options = tokenizer, engine, options
        self._unchecked_bytes = _ROWS_CHECKED_FIRST * _BYTES_A_CHECKED_ROW
        self._checked_rows = 0
        self._random = random.Random(0)
        self._uses_engine = not engine.refusal

    def encode(self, rows: Texts) -> Encoded:
        if not self._uses_engine:
            return self._by_tokenizer(rows)
        encoded, doubtful = self._engine.encode(self._tokenizer, self._options, rows)
        self._check_sample(rows)
        # Another run that shares the engine may also have found the difference.
        if self._engine.refusal:
            self._uses_engine = False
            raise EngineDiffers(self._engine.refusal)
        if not doubtful:
            return encoded
        return encoded.replace(doubtful, self._by_tokenizer(rows.take(doubtful)))

    def _by_tokenizer(self, rows: Texts) -> Encoded:
        return reference.encode(self._tokenizer, self._options, rows, self._engine.id_type)

    def _check_sample(self, rows: Texts) -> None:
        """Compares as many random rows as are due. A mismatch sets the engine's refusal."""
        is_thin = self._checked_rows >= _ROWS_CHECKED_DENSELY
        due = self._unchecked_bytes + rows.nbytes // (_THINNING if is_thin else 1)
        count = min(due // _BYTES_A_CHECKED_ROW, len(rows))
        self._unchecked_bytes = due - count * _BYTES_A_CHECKED_ROW
        self._checked_rows += count
        if count:
            sample = rows.take(self._random.sample(range(len(rows)), count), _CHARACTERS_CHECKED)
            self._engine.check(self._tokenizer, self._options, sample)


def warn_of_refusal(refusal: str) -> None:
    warn(
        f"padwise's engine cannot stand in for this tokenizer: {refusal}. The tokenizer itself "
        "encodes every row, which is exact but slower; to do that only once, use cache_dir or "
        "save the result"
    )

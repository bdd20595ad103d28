"""Encodes a long text with the user's tokenizer, in bounded memory.

A tokenizer takes over 100 bytes for each byte of a text. So it gets the text in windows that
overlap. Two windows are joined only where they agree on every token in the middle of their overlap,
and only at the start of a word. If they do not agree, the first one grows.
"""

import bisect
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from padwise._text.tokenizer import Tokenizer

#: The sizes of a window and of an overlap, in characters.
_WINDOW = 2**15
_OVERLAP = 2**10


class _Window(NamedTuple):
    """The tokenizer's encoding of a part of the text, and where in the text that part lies."""

    encoding: Any
    start: int
    stop: int

    @classmethod
    def of(cls, tokenizer: Tokenizer, text: str, start: int, stop: int) -> Self:
        return cls(tokenizer.unframed_encoding(text[start:stop]), start, stop)

    def span(self, token: int) -> tuple[int, int]:
        start, stop = self.encoding.token_to_chars(token)
        return self.start + start, self.start + stop

    def tokens(self, start: int, stop: int) -> range:
        """Returns the numbers of the tokens that begin from `start` up to `stop`."""
        tokens = range(len(self.encoding))
        first, last = (bisect.bisect(tokens, (at, -1), key=self.span) for at in (start, stop))
        return tokens[first:last]

    def describe(self, tokens: range) -> list[tuple[int, tuple[int, int], bool]]:
        """Returns the id and the span of each token, and whether it starts a word."""
        ids, word = self.encoding.ids, self.encoding.token_to_word
        return [(ids[at], self.span(at), at > 0 and word(at - 1) != word(at)) for at in tokens]


def ids_of(tokenizer: Tokenizer, text: str) -> NDArray[np.uint32]:
    """Returns the ids of `text`, without truncation and without special tokens around it."""
    parts, first = [], 0
    window = _Window.of(tokenizer, text, 0, _WINDOW)
    while window.stop < len(text):
        following = _Window.of(tokenizer, text, window.stop - _OVERLAP, window.stop + _WINDOW)
        if seam := _seam(window, following, _joins_within_words(tokenizer)):
            parts.append(np.array(window.encoding.ids[first : seam[0]], np.uint32))
            window, first = following, seam[1]
        else:
            window = _Window.of(tokenizer, text, window.start, 2 * window.stop - window.start)
    return np.concatenate([*parts, np.array(window.encoding.ids[first:], np.uint32)])


def _seam(left: _Window, right: _Window, within_words: bool) -> tuple[int, int] | None:
    """Returns the number in each window of a token at which the two can be joined."""
    middle = right.start + _OVERLAP // 4, left.stop - _OVERLAP // 4
    ours, theirs = left.tokens(*middle), right.tokens(*middle)
    shared = left.describe(ours)
    # A run of one token, such as spaces, may belong to something that lies beyond both windows.
    if shared != right.describe(theirs) or len({token_id for token_id, _, _ in shared}) < 2:
        return None
    starts = (at for at, (_, _, starts_word) in enumerate(shared) if starts_word or within_words)
    return next(((ours[at], theirs[at]) for at in starts), None)


def _joins_within_words(tokenizer: Tokenizer) -> bool:
    """Returns whether the tokenizer is a BPE that does not split words, as that of Llama 2 is.

    The tokens of a BPE are right if each two neighbours are, so any shared token joins two windows.
    """
    model, splitter = tokenizer.backend.model, tokenizer.backend.pre_tokenizer
    is_whole = splitter is None or getattr(splitter, "split", None) is False
    return is_whole and type(model).__name__ == "BPE"

"""Loads and caches the native engine for a tokenizer, and checks that the two agree.

The engine is trusted only as far as it has been checked. Each character is compared with the
tokenizer when it first appears. A row that the engine cannot be sure of, such as one with a
character that failed its check, is *doubtful* and is left to the tokenizer.
"""

import functools
import hashlib
import json
import os
import re
import string
from typing import Any

import pyarrow as pa

from padwise import _native
from padwise._schema.notes import Note
from padwise._text import long_texts, reference
from padwise._text.describe import vocabulary_note
from padwise._text.texts import Encoded, EncodeOptions, Texts
from padwise._text.tokenizer import LOCK, Tokenizer

#: Setting this environment variable to 1 has the user's tokenizer encode every row.
NO_ENGINE = "PADWISE_NO_ENGINE"

_ENGINES_KEPT = 4
#: An engine's buffers grow with its longest text and never shrink. So after a call with more bytes
#: than this, the engine is not kept beyond its run.
_MOST_BYTES_TO_KEEP = 2**24
_engines: dict[str, "Engine"] = {}

# These texts cover what a check of single characters would miss: runs, contractions, long words,
# and characters that combine.
PROBES = (
    "",
    " ",
    "  Two  spaces,   three\t\ttabs \n\n\n and\r\nlines \n",
    "I'm sure they'll say it's 12345678.90, or DON'T: camelCaseWord's HTTPServer2",
    "----- ===== ......... ~~~~~~~ ****** ______ !?!?! (((x))) a/b//c\n\n//",
    "antidisestablishmentarianism" * 5,
    "de\u0301ja\u0300 vu, d\u00e9j\u00e0; \u039f\u0394\u039f\u03a3 \u0130\ufb01 \u1112\u1161\u11ab",
    "\u65e5\u672c\u8a9e\u306e\u6587 \uff76\uff9e \u0915\u094d\u0937\u093f",
    "\U0001f469\u200d\U0001f4bb",
)
# The tokenizer's normalization tables are from Unicode 9. These ranges hold the characters added
# since then that compose with a neighbour or change places with one. A check of one character may
# not reveal that, so none of them is trusted if the tokenizer has a normalizer.
_COMBINES_SINCE_UNICODE_9 = re.compile(
    "[\u07fd\u0897-\u089f\u08ca-\u08d3\u09fe\u0c3c\u0d3b\u0d3c\u0eba\u1715\u1abf-\u1aeb"
    "\u1df6-\u1dfa\ua82c\U000105c0-\U000105ff\U00010d00-\U00011fff\U00016100-\U0001613f"
    "\U00016d40-\U00016d7f\U00016ff0\U00016ff1\U0001e08f-\U0001e6ff]"
)


class Engine:
    """A native engine, or the reason why a tokenizer cannot have one.

    An engine keeps no reference to a tokenizer. A method that needs one takes it as an argument,
    and that tokenizer must have this engine's fingerprint.
    """

    def __init__(self, fingerprint: str, id_count: int, native: _native.Engine | str) -> None:
        self.fingerprint = fingerprint
        self.id_type = pa.uint16() if id_count <= 2**16 else pa.int32()
        self._native = None if isinstance(native, str) else native
        #: The reason why the tokenizer has to encode every row, or None if the engine can be used.
        self.refusal = native if isinstance(native, str) else None
        self._vocabulary: Note | None = None

    def vocabulary(self, tokenizer: Tokenizer) -> Note:
        """Returns the note of the vocabulary. One thread makes it, and the others wait for it."""
        with LOCK:
            self._vocabulary = self._vocabulary or vocabulary_note(tokenizer)
            return self._vocabulary

    def encode(
        self, tokenizer: Tokenizer, options: EncodeOptions, rows: Texts
    ) -> tuple[Encoded, list[int]]:
        """Returns the encoded rows and the indices of the doubtful ones, which are left empty.

        Characters that appear for the first time are checked here. If one fails, the rows are
        encoded again, so that those that contain it become doubtful.
        """
        if rows.nbytes > _MOST_BYTES_TO_KEEP:
            with LOCK:
                _engines.pop(self.fingerprint, None)
        encoded, doubtful, unchecked = self._encode(tokenizer, options, rows)
        if unchecked and not self._check_characters(tokenizer, unchecked):
            encoded, doubtful, _ = self._encode(tokenizer, options, rows)
        return encoded, doubtful

    def check(self, tokenizer: Tokenizer, options: EncodeOptions, rows: Texts) -> None:
        """Compares the engine with the tokenizer on every row that is not doubtful.

        A difference sets `refusal`, which ends the use of this engine.
        """
        encoded, doubtful = self.encode(tokenizer, options, rows)
        for row in self._differing(tokenizer, options, rows, encoded):
            if row not in doubtful:
                self.refusal = f"it gave other ids for {rows.first[row].as_py()[:60]!r}"
                return

    def check_on_loading(self, tokenizer: Tokenizer) -> None:
        """Checks a new engine on the ASCII characters, the probe texts and the added tokens."""
        self._check_characters(tokenizer, "".join(map(chr, range(128))))
        options = _plain_options(tokenizer)
        letters = Texts.of(list(string.ascii_letters))
        if len(self._encode(tokenizer, options, letters)[1]) == len(letters):
            self.refusal = "it does not split or encode plain letters as the tokenizer does"
            return
        added = (
            f"{token} a{token}b  {token}  {token}{token}\nc {token}"
            for token in tokenizer.added_tokens
        )
        self.check(tokenizer, options, Texts.of([*PROBES, *added]))

    def _encode(
        self, tokenizer: Tokenizer, options: EncodeOptions, rows: Texts
    ) -> tuple[Encoded, list[int], str]:
        """Returns the encoded rows, the doubtful rows' indices and the unchecked characters."""
        assert self._native is not None
        ids, marks, ends, doubtful, unchecked = self._native.encode(
            vars(options),
            rows.first,
            rows.second,
            rows.spans,
            self.id_type == pa.uint16(),
            functools.partial(long_texts.ids_of, tokenizer),
        )
        offsets = pa.array(ends)
        encoded = Encoded(
            pa.ListArray.from_arrays(offsets, pa.array(ids)),
            pa.ListArray.from_arrays(offsets, pa.array(marks)) if rows.has_marks else None,
        )
        return encoded, doubtful, unchecked

    def _differing(
        self, tokenizer: Tokenizer, options: EncodeOptions, rows: Texts, encoded: Encoded
    ) -> list[int]:
        """Returns the indices of the rows of `encoded` that the tokenizer encodes differently."""
        expected = reference.encode(tokenizer, options, rows, self.id_type)
        if encoded == expected:
            return []
        return [row for row in range(len(rows)) if encoded.row(row) != expected.row(row)]

    def _check_characters(self, tokenizer: Tokenizer, characters: str) -> bool:
        """Compares each character with the tokenizer, and returns whether all of them passed.

        The native engine records which characters are trusted and which are not.
        """
        assert self._native is not None
        probes = list(map(_among_others, characters))
        options, rows = _plain_options(tokenizer), Texts.of(probes)
        encoded, doubtful, _ = self._encode(tokenizer, options, rows)
        failed = {*doubtful, *self._differing(tokenizer, options, rows, encoded)}
        normalizes = tokenizer.backend.normalizer is not None
        doubted = {
            character
            for row, character in enumerate(characters)
            if row in failed
            or (normalizes and _COMBINES_SINCE_UNICODE_9.match(character))
            or not self._splits_alike(tokenizer, _among_marks(character) + probes[row])
        }
        self._native.record("".join(set(characters) - doubted), "".join(doubted))
        return not doubted

    def _splits_alike(self, tokenizer: Tokenizer, text: str) -> bool:
        """Returns whether the engine normalizes `text` and splits its words as the tokenizer does.

        Equal ids do not show that. Both may be the unknown token, and a split at another position
        changes the ids only if a token would span it.
        """
        assert self._native is not None
        with LOCK:
            normalizer, splitter = tokenizer.backend.normalizer, tokenizer.backend.pre_tokenizer
            normalized = text if normalizer is None else normalizer.normalize_str(text)
            words = (
                [(normalized, None)] if splitter is None else splitter.pre_tokenize_str(normalized)
            )
        # A byte-level word is spelled with one character for each byte.
        is_byte_level = self._native.is_byte_level
        lengths = [len(word if is_byte_level else word.encode()) for word, _ in words]
        return self._native.split(text) == (normalized, lengths)


def _among_others(character: str) -> str:
    """Returns a text that puts `character` beside letters, digits, punctuation and spaces.

    How that text is split shows which class of character the tokenizer takes it for.
    """
    return "_a_a A_1_'s a'_a __._\n_".replace("_", character)


def _among_marks(character: str) -> str:
    """Returns a text that shows whether `character` combines with its neighbours.

    SentencePiece's normalizer turns a short grapheme that starts with U+00AA into a single "a".
    """
    return "e\u0301_\u0316 \xaa_ _\xaa\u0301 ".replace("_", character)


def _plain_options(tokenizer: Tokenizer) -> EncodeOptions:
    return EncodeOptions(
        add_special_tokens=True, split_special_tokens=tokenizer.splits_special_tokens
    )


def engine_revision() -> str:
    """Returns a name for what encodes the rows, so that a cache holds no ids of another engine.

    Change the name whenever a fault in the ids is mended.
    """
    return "the tokenizer" if _is_switched_off() else "tk-encode 0.1.1"


def _is_switched_off() -> bool:
    return os.environ.get(NO_ENGINE, "") not in ("", "0")


def load_engine(tokenizer: Tokenizer) -> Engine:
    """Returns the engine for the tokenizer's current state, from the cache if it is there."""
    with LOCK:
        if tokenizer.fingerprint in _engines and not _is_switched_off():
            return _engines[tokenizer.fingerprint]
        try:
            serialized = tokenizer.serialized()
        except ValueError as obstacle:
            return _without_engine(tokenizer, str(obstacle))
        # The fingerprint leaves out the truncation and padding settings, since any call of the
        # tokenizer may change them. In the JSON, they come before the added tokens.
        steps = serialized[serialized.index('"added_tokens":') :]
        fingerprint = _digest([tokenizer.splits_special_tokens], steps)
        tokenizer.fingerprint = fingerprint if tokenizer.is_private else None
        if _is_switched_off():
            return Engine(fingerprint, _id_count(tokenizer), f"{NO_ENGINE} is set")
        engine = _engines.pop(fingerprint, None) or _new_engine(tokenizer, serialized, fingerprint)
        _engines[fingerprint] = engine
        for oldest in list(_engines)[:-_ENGINES_KEPT]:
            del _engines[oldest]
        return engine


def _new_engine(tokenizer: Tokenizer, serialized: str, fingerprint: str) -> Engine:
    try:
        native = _native.Engine(serialized)
    except ValueError as obstacle:
        return Engine(fingerprint, _id_count(tokenizer), str(obstacle))
    engine = Engine(fingerprint, native.id_count, native)
    engine.check_on_loading(tokenizer)
    return engine


def _without_engine(tokenizer: Tokenizer, refusal: str) -> Engine:
    """Returns an `Engine` that leaves every row to a tokenizer that cannot be serialized.

    With no JSON to hash, the fingerprint is made from the tokenizer's class, its vocabulary, and
    the ids that it gives for the probe texts.
    """
    vocabulary = sorted(tokenizer.given.get_vocab().items())
    ids = tokenizer.call([*PROBES, *(f"a{token} b" for token in tokenizer.added_tokens)]).ids
    fingerprint = _digest([type(tokenizer.given).__qualname__, vocabulary, ids])
    return Engine(fingerprint, _id_count(tokenizer), refusal)


def _id_count(tokenizer: Tokenizer) -> int:
    return int(max(tokenizer.given.get_vocab().values(), default=0)) + 1


def _digest(values: list[Any], text: str = "") -> str:
    digest = hashlib.sha256(json.dumps(values).encode())
    digest.update(text.encode())
    return digest.hexdigest()[:32]

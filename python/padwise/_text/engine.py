"""The native engine for a tokenizer: loaded once, and trusted only as far as it was checked."""

import hashlib
import json
import string
from typing import Any

import pyarrow as pa

from padwise import _native
from padwise._text import reference
from padwise._text.texts import Encoded, EncodeOptions, Texts
from padwise._text.tokenizer import LOCK, Tokenizer

_ENGINES_KEPT = 4
_engines: dict[str, "Engine"] = {}

# What no single character shows: runs, contractions, long words, and characters that combine.
_PROBES = (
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
# Historic and recent scripts. Only there has Unicode added pairs that compose since version 9,
# which the tokenizer's tables are from, and no probe of one character would show such a pair.
_MAY_COMPOSE = range(0x10000, 0x1D000)


class Engine:
    """Keeps no tokenizer. Each method takes one that has this engine's fingerprint."""

    def __init__(self, fingerprint: str, id_count: int, native: _native.Engine | str) -> None:
        self.fingerprint = fingerprint
        self.id_type = pa.uint16() if id_count <= 2**16 else pa.int32()
        self._native = None if isinstance(native, str) else native
        #: Why the tokenizer has to encode every row itself.
        self.refusal = native if isinstance(native, str) else None

    def encode(
        self, tokenizer: Tokenizer, options: EncodeOptions, rows: Texts
    ) -> tuple[Encoded, list[int]]:
        """The rows, and which of them are in doubt and were left empty."""
        encoded, doubtful, unchecked = self._encode(options, rows)
        if unchecked and not self._check_characters(tokenizer, unchecked):
            encoded, doubtful, _ = self._encode(options, rows)
        return encoded, doubtful

    def check(self, tokenizer: Tokenizer, options: EncodeOptions, rows: Texts) -> bool:
        """Compares the rows that are not in doubt. A difference ends the engine's use."""
        encoded, doubtful = self.encode(tokenizer, options, rows)
        for row in self._differing(tokenizer, options, rows, encoded):
            if row not in doubtful:
                self.refusal = f"it gave other ids for {rows.first[row].as_py()[:60]!r}"
                return False
        return True

    def check_on_loading(self, tokenizer: Tokenizer) -> None:
        self._check_characters(tokenizer, "".join(map(chr, range(128))))
        options = _plain_options(tokenizer)
        letters = Texts.of(list(string.ascii_letters))
        if len(self._encode(options, letters)[1]) == len(letters):
            self.refusal = "it does not split or encode plain letters as the tokenizer does"
            return
        added = (f"{it} a{it}b  {it}  {it}{it}\nc {it}" for it in tokenizer.added_tokens)
        self.check(tokenizer, options, Texts.of([*_PROBES, *added]))

    def _encode(self, options: EncodeOptions, rows: Texts) -> tuple[Encoded, list[int], str]:
        assert self._native is not None
        ids, marks, ends, doubtful, unchecked = self._native.encode(
            vars(options), rows.first, rows.second, rows.spans, self.id_type == pa.uint16()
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
        expected = reference.encode(tokenizer, options, rows, self.id_type)
        if encoded == expected:
            return []
        return [row for row in range(len(rows)) if encoded.row(row) != expected.row(row)]

    def _check_characters(self, tokenizer: Tokenizer, characters: str) -> bool:
        """Records a verdict on each, and says whether all are trusted."""
        assert self._native is not None
        probes = list(map(_among_others, characters))
        options, rows = _plain_options(tokenizer), Texts.of(probes)
        encoded, doubtful, _ = self._encode(options, rows)
        failed = {*doubtful, *self._differing(tokenizer, options, rows, encoded)}
        normalizes = tokenizer.backend.normalizer is not None
        doubted = {
            character
            for row, character in enumerate(characters)
            if row in failed
            or (normalizes and ord(character) in _MAY_COMPOSE)
            # Ids alone hide a word that is split elsewhere, unless a token would span the split.
            or self._native.word_lengths(probes[row]) != self._word_lengths(tokenizer, probes[row])
        }
        self._native.record("".join(set(characters) - doubted), "".join(doubted))
        return not doubted

    def _word_lengths(self, tokenizer: Tokenizer, text: str) -> list[int]:
        assert self._native is not None
        with LOCK:
            normalizer, splitter = tokenizer.backend.normalizer, tokenizer.backend.pre_tokenizer
            text = text if normalizer is None else normalizer.normalize_str(text)
            split = [(text, None)] if splitter is None else splitter.pre_tokenize_str(text)
        # A byte-level word is spelled with one character for each byte.
        is_byte_level = self._native.is_byte_level
        return [len(word if is_byte_level else word.encode()) for word, _ in split]


def _among_others(character: str) -> str:
    """Beside letters, digits, punctuation, spaces and marks, which shows what it counts as."""
    marks = "" if character.isascii() else "e\u0301_\u0316 "
    return f"_a_a A_1_'s __._\n{marks}_".replace("_", character)


def _plain_options(tokenizer: Tokenizer) -> EncodeOptions:
    return EncodeOptions(
        add_special_tokens=True, split_special_tokens=tokenizer.splits_special_tokens
    )


def load_engine(tokenizer: Tokenizer) -> Engine:
    """The engine for the tokenizer as it is now."""
    with LOCK:
        try:
            serialized = tokenizer.serialized()
        except ValueError as obstacle:
            return _without_engine(tokenizer, str(obstacle))
        # The truncation and padding that a call leaves behind come before the added tokens.
        steps = serialized[serialized.index('"added_tokens":') :]
        fingerprint = _digest([tokenizer.splits_special_tokens], steps)
        engine = _engines.pop(fingerprint, None) or _new_engine(tokenizer, serialized, fingerprint)
        _engines[fingerprint] = engine
        for oldest in list(_engines)[:-_ENGINES_KEPT]:
            del _engines[oldest]
        return engine


def _new_engine(tokenizer: Tokenizer, serialized: str, fingerprint: str) -> Engine:
    try:
        native = _native.Engine(serialized)
    except ValueError as obstacle:
        id_count = max(tokenizer.given.get_vocab().values(), default=0) + 1
        return Engine(fingerprint, id_count, str(obstacle))
    engine = Engine(fingerprint, native.id_count, native)
    engine.check_on_loading(tokenizer)
    return engine


def _without_engine(tokenizer: Tokenizer, refusal: str) -> Engine:
    """A tokenizer that cannot say what it does is known by its tokens, and by what it gives."""
    vocabulary = sorted(tokenizer.given.get_vocab().items())
    ids = tokenizer.call([*_PROBES, *(f"a{it} b" for it in tokenizer.added_tokens)]).ids
    fingerprint = _digest([type(tokenizer.given).__qualname__, vocabulary, ids])
    return Engine(fingerprint, max((it for _, it in vocabulary), default=0) + 1, refusal)


def _digest(values: list[Any], text: str = "") -> str:
    digest = hashlib.sha256(json.dumps(values).encode())
    digest.update(text.encode())
    return digest.hexdigest()[:32]

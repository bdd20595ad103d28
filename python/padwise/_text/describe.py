"""What a tokenizer says about the ids that it makes, as a `Note` for later steps."""

import hashlib
import json
from collections.abc import Iterable
from itertools import takewhile
from operator import itemgetter
from typing import Any, TypeVar

from padwise._schema.notes import Note
from padwise._text.tokenizer import LOCK, Tokenizer

T = TypeVar("T")

_PROBE = "a"


def vocabulary_note(tokenizer: Tokenizer) -> Note:
    """Returns a note of the vocabulary alone. It reads every token, so callers keep the result.

    The digest leaves out the added tokens that have the highest ids. So a tokenizer keeps its
    digest when tokens are added to it.
    """
    with LOCK:
        vocabulary, added = tokenizer.given.get_vocab(), set(tokenizer.added_tokens)
    # Sorting by id alone is quicker than comparing pairs. It leaves the second sort only the tokens
    # that share an id, whose order in the dict changes from run to run.
    tokens = sorted(zip(vocabulary.values(), vocabulary, strict=True), key=itemgetter(0))
    tokens.sort()
    size = tokens[-1][0] + 1 if tokens else 0
    while tokens and tokens[-1][1] in added:
        tokens.pop()
    digest = hashlib.sha256(json.dumps(tokens, check_circular=False).encode())
    return Note(vocabulary=frozenset([digest.hexdigest()[:16]]), vocabulary_size=frozenset([size]))


def settings_note(tokenizer: Tokenizer, adds_special_tokens: bool, is_pair: bool) -> Note:
    """Returns a note of how the tokenizer pads and truncates now."""
    given = tokenizer.given
    with LOCK:
        leading, trailing = added_ids(given) if adds_special_tokens else ([], [])
        if tokenizer.is_bare:
            padding, truncation = given.padding or {}, given.truncation or {}
            pad_id, sides = (
                padding.get("pad_id"),
                (padding.get("direction"), truncation.get("direction")),
            )
        else:
            pad_id, sides = given.pad_token_id, (given.padding_side, given.truncation_side)
        return Note(
            pad_id=_known([pad_id]),
            eos_id=_known([getattr(given, "eos_token_id", None)]),
            padding_side=_known(sides[:1]),
            truncation_side=_known(sides[1:]),
            leading_ids=_known(leading),
            trailing_ids=_known(trailing),
            pair_separator=_known(trailing[-1:] if is_pair else []),
            offsets_positions=offsets_positions(given),
        )


def _known(values: Iterable[T | None]) -> frozenset[T]:
    return frozenset(value for value in values if value is not None)


def offsets_positions(tokenizer: Any) -> bool:
    """Returns whether a tokenizer is of RoBERTa's kind, as those of XLM-R, MPNet and ESM are.

    Most models with such a tokenizer number their first token 2, which is the pad id plus one.
    Some that were distilled into BERT number it 0, so the tokenizer alone cannot say which.
    """
    is_encoders = all(getattr(tokenizer, f"{kind}_token", None) for kind in ("cls", "mask"))
    return is_encoders and tokenizer.pad_token_id == 1


def added_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Returns the ids that a tokenizer of either library puts before a text, and after it."""
    marked = _marked_ids(tokenizer)
    leading = [id for id, _ in takewhile(lambda pair: pair[1], marked)]
    trailing = [id for id, _ in takewhile(lambda pair: pair[1], reversed(marked))]
    return leading, trailing[::-1]


def _marked_ids(tokenizer: Any) -> list[tuple[int, int]]:
    """Returns the ids of a short text, each paired with whether the tokenizer added it."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "encode_batch"):
        encoded = tokenizer(_PROBE, return_special_tokens_mask=True)
        return list(zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True))
    # The tokenizers of layout models take no plain text, but their backends do.
    encoded = backend.encode(_PROBE)
    tokens = zip(encoded.ids, encoded.special_tokens_mask, encoded.attention_mask, strict=True)
    return [(id, is_added) for id, is_added, is_real in tokens if is_real]

"""The tokens that a tokenizer puts around a text."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from padwise._collate.spec import Side
from padwise._util.pickling import Picklable, Pickled

_PROBE = "a"


@dataclass(frozen=True)
class SpecialTokens(Picklable):
    """The tokens that truncation keeps. It mirrors `SpecialTokens` in rust/core/src/recipe.rs."""

    _pickled = Pickled("special tokens", "ids", "count", "pad_id")

    ids: tuple[int, ...]
    count: int
    pad_id: int | None


def special_tokens(tokenizer: Any, side: Side) -> SpecialTokens | None:
    """Returns the special tokens that `tokenizer` adds at `side`, or None if it adds none there.

    `side` is the end of a text that truncation cuts.
    """
    marked = _marked_ids(tokenizer)
    from_side = marked if side == "left" else marked[::-1]
    added = [id for id, _ in takewhile(lambda pair: pair[1], from_side)]
    if not added:
        return None
    # A row may have a different special token in that position, such as the code of another
    # language. So all special tokens count, except those that can occur within a text.
    within_text = (getattr(tokenizer, f"{kind}_token_id", None) for kind in ("pad", "unk", "mask"))
    ids = {*tokenizer.all_special_ids}.difference(within_text).union(added)
    pad_id = tokenizer.pad_token_id
    return SpecialTokens(tuple(sorted(ids)), len(added), None if pad_id in added else pad_id)


def _marked_ids(tokenizer: Any) -> list[tuple[int, int]]:
    """Returns the ids of a short text, each paired with whether the tokenizer added it."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        encoded = tokenizer(_PROBE, return_special_tokens_mask=True)
        return list(zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True))
    # The tokenizers of layout models take no plain text, but their backends do.
    encoded = backend.encode(_PROBE)
    tokens = zip(encoded.ids, encoded.special_tokens_mask, encoded.attention_mask, strict=True)
    return [(id, is_added) for id, is_added, is_real in tokens if is_real]

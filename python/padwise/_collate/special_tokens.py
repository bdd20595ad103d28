"""The tokens that a tokenizer puts around a text."""

from dataclasses import dataclass
from typing import Any

from padwise._collate.spec import Side
from padwise._schema.notes import Note
from padwise._text.describe import added_ids
from padwise._util.pickling import Picklable, Pickled


@dataclass(frozen=True)
class SpecialTokens(Picklable):
    """The tokens that truncation keeps. It mirrors `SpecialTokens` in rust/core/src/recipe.rs."""

    _pickled = Pickled("special tokens", "ids", "count", "pad_id", "pair_separator")

    ids: tuple[int, ...]
    count: int
    pad_id: int | None
    pair_separator: int | None = None


def special_tokens(tokenizer: Any, side: Side) -> SpecialTokens | None:
    """Returns the tokens that truncation keeps when it cuts `side`, or None if there are none."""
    leading, trailing = added_ids(tokenizer)
    added = leading if side == "left" else trailing
    separator = getattr(tokenizer, "sep_token_id", None)
    if separator not in trailing:
        # A tokenizer that only closes its texts, as T5's does, closes the first of a pair too.
        separator = trailing[-1] if trailing and not leading else None
    if not added and separator is None:
        return None
    # A row may have a different special token in that position, such as the code of another
    # language. So all special tokens count, except those that can occur within a text.
    within_text = (getattr(tokenizer, f"{kind}_token_id", None) for kind in ("pad", "unk", "mask"))
    ids = {*tokenizer.all_special_ids}.difference(within_text).union(added)
    pad_id = None if tokenizer.pad_token_id in added else tokenizer.pad_token_id
    return SpecialTokens(tuple(sorted(ids)), len(added), pad_id, separator)


def noted_special_tokens(note: Note, side: Side) -> SpecialTokens | None:
    """Returns what `special_tokens` does, from the note that `tokenize` made."""
    added = note.leading_ids if side == "left" else note.trailing_ids
    separator = min(note.pair_separator, default=None)
    if not added and separator is None:
        return None
    ids = tuple(sorted(note.leading_ids | note.trailing_ids))
    return SpecialTokens(ids, len(added), None, separator)


def padded_ending(tokenizer: Any) -> tuple[int, int] | None:
    """Returns the id that closes a text and the pad id, which together reveal stored padding."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return None
    _, trailing = added_ids(tokenizer)
    pad_id = tokenizer.pad_token_id
    return (trailing[-1], pad_id) if trailing and pad_id not in (None, *trailing) else None

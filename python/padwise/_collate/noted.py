"""Completes the options of a `Collator` that has no tokenizer from the notes of its data."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, TypeVar

from padwise._collate.options import CollateOptions
from padwise._collate.special_tokens import noted_special_tokens
from padwise._errors import DataError
from padwise._schema.notes import Note

T = TypeVar("T")


def completed(options: CollateOptions, notes: Iterable[Note]) -> CollateOptions:
    """Returns `options` with the sides and special tokens that `notes` agree on."""
    note, unset = functools.reduce(operator.or_, notes, Note()), options.left_to_notes
    changes: dict[str, Any] = {}
    # A tokenizer pads on the left for generating. For a loss, that would only shift the positions.
    if "padding_side" in unset and not (options.shares_rows or options.objective):
        changes["padding_side"] = _agreed("padding_side", note.padding_side, "right")
    if options.truncation:
        side: Any = options.truncation
        if "truncation_side" in unset:
            changes["truncation"] = side = _agreed("truncation_side", note.truncation_side, "right")
        if "keep_special_tokens" in unset:
            changes["special_tokens"] = noted_special_tokens(note, side)
    return replace(options, **changes)


def pad_id(options: CollateOptions, note: Note) -> int | None:
    """Returns the id to pad a column with. As with a tokenizer, end-of-text can stand in."""
    if "pad_value" not in options.left_to_notes:
        return options.pad_id
    return _agreed("pad_value", note.pad_id or note.eos_id, 0)


def _agreed(option: str, values: frozenset[T], default: T) -> T:
    if len(values) > 1:
        listed = " and ".join(sorted(map(repr, values)))
        raise DataError(
            f"the data was tokenized with different settings for {option} ({listed}); give the "
            f"Collator the tokenizer of your model, or {option}"
        )
    return next(iter(values), default)

"""The options of `Collator` and `pad_batch`: checked, and completed from the tokenizer."""

import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict, TypeVar

import numpy as np

from padwise._collate.masking import MaskedLM, Vocabulary
from padwise._collate.spec import Side
from padwise._collate.special_tokens import SpecialTokens, padded_ending, special_tokens
from padwise._schema.roles import GIVEN_ROLES, Column, GivenRole
from padwise._text.describe import offsets_positions
from padwise._util.arguments import (
    check_keywords,
    choice,
    column_names,
    flag,
    integer,
    optional_integer,
)
from padwise._util.pickling import Picklable, Pickled

T = TypeVar("T")

#: Tokenizers report about 1e30 when their model has no limit.
_NO_MODEL_LIMIT = 10**12

ENCODERS_LEAK = (
    "most encoders let packed documents attend to each other, so MaskedLM refuses a packed batch; "
    "pack with boundaries=False and do without padding_free and pack_rows, or pass "
    "position_ids_start if your model keeps documents apart"
)


class Keywords(TypedDict, total=False):
    """The options as users give them. `Collator` describes each."""

    columns: Iterable[str] | None
    roles: Mapping[str, GivenRole] | None
    pad_value: int | Mapping[str, float] | None
    padding: Literal["longest", "max_length", True]
    max_length: int | Mapping[str, int] | None
    truncation: bool
    keep_special_tokens: bool | None
    padding_side: Side | None
    truncation_side: Side | None
    pad_to_multiple_of: int | None
    dtype: Literal["int64", "int32"]
    float_dtype: Literal["float32", "float64"]
    mask_dtype: Literal["int64", "int32", "bool"]
    mask_names: Mapping[str, str | None] | None
    stack: Iterable[str]
    nulls: Literal["raise", "pad"]
    objective: Literal["causal"] | MaskedLM | None
    padding_free: bool
    pack_rows: bool
    return_position_ids: bool
    position_ids_start: int | None
    return_flash_attn_kwargs: bool | None
    return_seq_idx: bool | None
    return_tensors: Literal["pt", "np"]
    max_bytes: int


@dataclass(frozen=True)
class CollateOptions(Picklable):
    """The checked options of a collator. They are hashable, so that they can key a cache."""

    _pickled = Pickled(
        "collate options",
        "columns",
        "pad_id",
        "pad_token_type",
        "pad_values",
        "to_max_length",
        "max_length",
        "max_lengths",
        "truncation",
        "padding_side",
        "pad_to_multiple_of",
        "dtype",
        "mask_dtype",
        "mask_names",
        "stack",
        "pad_nulls",
        "objective",
        "vocabulary",
        "has_tokenizer",
        "padding_free",
        "return_position_ids",
        "position_ids_start",
        "return_flash_attn_kwargs",
        "return_seq_idx",
        "return_tensors",
        "max_bytes",
        "pack_rows",
        "roles",
        "float_dtype",
        "special_tokens",
        "padded_ending",
        "offsets_positions",
        "left_to_notes",
    )

    columns: tuple[str, ...] | None
    #: This is None if the tokenizer has no id to pad with. `pad_values` must then name each token
    #: column.
    pad_id: int | None
    pad_token_type: int
    pad_values: tuple[tuple[str, float], ...]
    to_max_length: bool
    max_length: int | None
    max_lengths: tuple[tuple[str, int], ...]
    #: The side that truncation cuts, or None if a row that is too long is an error.
    truncation: Side | None
    padding_side: Side
    pad_to_multiple_of: int | None
    dtype: str
    mask_dtype: str
    mask_names: tuple[tuple[str, str | None], ...]
    stack: tuple[str, ...]
    pad_nulls: bool
    objective: Literal["causal"] | MaskedLM | None
    vocabulary: Vocabulary | None
    has_tokenizer: bool
    padding_free: bool
    return_position_ids: bool
    position_ids_start: int | None
    return_flash_attn_kwargs: bool
    return_seq_idx: bool
    return_tensors: str
    max_bytes: int
    pack_rows: bool = False
    roles: tuple[tuple[str, GivenRole], ...] = ()
    float_dtype: str = "float32"
    #: The special tokens that truncation keeps.
    special_tokens: SpecialTokens | None = None
    #: The last id of a text and the pad id, by which stored padding shows.
    padded_ending: tuple[int, int] | None = None
    #: Whether the tokenizer leaves it unknown where positions start. See `Note`.
    offsets_positions: bool = False
    #: The options that neither the user nor a tokenizer has set, so that the data's notes decide.
    left_to_notes: tuple[str, ...] = ()

    @property
    def shares_rows(self) -> bool:
        """Returns whether several rows of the data can end up in one row of the batch."""
        return self.padding_free or self.pack_rows


def setting(by_column: Iterable[tuple[str, T]], column: Column, default: T) -> T:
    """Returns the value for `column` in an option of the form `{column: value}`, or `default`."""
    values = dict(by_column)
    return next((values[name] for name in column.spellings if name in values), default)


def resolve_options(tokenizer: Any, given: Keywords) -> CollateOptions:
    """Checks the options that a user gave, and fills in the rest from `tokenizer` and defaults."""
    check_keywords(given, Keywords.__annotations__)
    if tokenizer is not None and not hasattr(tokenizer, "pad_token_id"):
        raise TypeError(f"tokenizer must be a transformers tokenizer, not {tokenizer!r}")

    def side(name: Literal["padding_side", "truncation_side"]) -> Side:
        chosen = given.get(name)
        chosen = getattr(tokenizer, name, "right") if chosen is None else chosen
        return choice(name, chosen, ("left", "right"))

    def on_unless_off(name: Literal["return_flash_attn_kwargs", "return_seq_idx"]) -> bool:
        return given.get(name) is None or flag(name, given[name])

    padding = choice("padding", given.get("padding", True), ("longest", "max_length", True))
    truncation = flag("truncation", given.get("truncation", False))
    cut_side = side("truncation_side")
    padding_free = flag("padding_free", given.get("padding_free", False))
    if padding_free and padding == "max_length":
        raise ValueError(
            'padding_free=True does not pad rows, so padding="max_length" cannot apply'
        )
    pack_rows = flag("pack_rows", given.get("pack_rows", False))
    if pack_rows and padding_free:
        raise ValueError("padding_free=True joins all rows into one, so pack_rows cannot apply")
    max_length = _max_length(
        given.get("max_length"), tokenizer, truncation or padding == "max_length"
    )

    keeps_special = given.get("keep_special_tokens")
    if keeps_special is None:
        keeps_special = callable(tokenizer)
    elif flag("keep_special_tokens", keeps_special) and tokenizer is None:
        raise ValueError("keep_special_tokens needs a Collator with a tokenizer, which says which")

    objective, vocabulary = given.get("objective"), None
    if isinstance(objective, MaskedLM):
        vocabulary = Vocabulary.of(tokenizer, objective.whole_word)
    elif objective not in (None, "causal"):
        raise ValueError(f'objective must be "causal", a MaskedLM or None, not {objective!r}')

    dtype = _dtype("dtype", given.get("dtype", "int64"), ("int64", "int32"))
    columns, pad_value = given.get("columns"), given.get("pad_value")
    return CollateOptions(
        columns=None if columns is None else column_names("columns", columns),
        pad_id=_pad_id(pad_value, tokenizer, dtype),
        pad_token_type=getattr(tokenizer, "pad_token_type_id", 0),
        pad_values=_by_column("pad_value", pad_value, _number),
        to_max_length=padding == "max_length",
        max_length=max_length,
        max_lengths=_by_column(
            "max_length", given.get("max_length"), lambda name, limit: integer(name, limit, 1)
        ),
        truncation=cut_side if truncation else None,
        padding_side=side("padding_side"),
        pad_to_multiple_of=optional_integer(
            "pad_to_multiple_of", given.get("pad_to_multiple_of"), 1
        ),
        dtype=dtype,
        mask_dtype=_dtype(
            "mask_dtype", given.get("mask_dtype", "int64"), ("int64", "int32", "bool")
        ),
        mask_names=_only_by_column("mask_names", given.get("mask_names"), _mask_name),
        stack=column_names("stack", given.get("stack", ())),
        pad_nulls=choice("nulls", given.get("nulls", "raise"), ("raise", "pad")) == "pad",
        objective=objective,
        vocabulary=vocabulary,
        has_tokenizer=tokenizer is not None,
        padding_free=padding_free,
        pack_rows=pack_rows,
        return_position_ids=flag("return_position_ids", given.get("return_position_ids", False)),
        position_ids_start=_position_ids_start(
            given, vocabulary is not None and (padding_free or pack_rows)
        ),
        return_flash_attn_kwargs=on_unless_off("return_flash_attn_kwargs"),
        return_seq_idx=on_unless_off("return_seq_idx"),
        return_tensors=choice("return_tensors", given.get("return_tensors", "pt"), ("pt", "np")),
        max_bytes=integer("max_bytes", given.get("max_bytes", 4 << 30), 1),
        roles=_only_by_column("roles", given.get("roles"), _role),
        float_dtype=_dtype(
            "float_dtype", given.get("float_dtype", "float32"), ("float32", "float64")
        ),
        special_tokens=special_tokens(tokenizer, cut_side)
        if keeps_special and truncation
        else None,
        padded_ending=padded_ending(tokenizer),
        offsets_positions=offsets_positions(tokenizer),
        left_to_notes=_left_to_notes(given) if tokenizer is None else (),
    )


def _left_to_notes(given: Mapping[str, Any]) -> tuple[str, ...]:
    names = ("pad_value", "padding_side", "truncation_side", "keep_special_tokens")
    # A dict of pad values names some columns, and leaves the others to their notes.
    return tuple(name for name in names if isinstance(given.get(name), Mapping | None))


def _position_ids_start(given: Keywords, masks_packed_batches: bool) -> int | None:
    start = given.get("position_ids_start")
    if start is None and masks_packed_batches:
        raise ValueError(ENCODERS_LEAK)
    return None if start is None else integer("position_ids_start", start, 0, 2**31 - 1)


def _max_length(given: Any, tokenizer: Any, is_needed: bool) -> int | None:
    """Returns the length limit for the columns that have no limit of their own."""
    if given is not None and not isinstance(given, Mapping):
        return integer("max_length", given, 1)
    limit = getattr(tokenizer, "model_max_length", None)
    if is_needed and limit is not None and limit < _NO_MODEL_LIMIT:
        return int(limit)
    if is_needed and given is None:
        raise ValueError(
            'truncation and padding="max_length" need max_length, '
            "or a tokenizer with a model_max_length"
        )
    return None


def _pad_id(pad_value: Any, tokenizer: Any, dtype: str) -> int | None:
    if pad_value is not None and not isinstance(pad_value, Mapping):
        if isinstance(pad_value, float) and pad_value.is_integer():
            pad_value = int(pad_value)
        return integer("pad_value", pad_value, np.iinfo(dtype).min, np.iinfo(dtype).max)
    if tokenizer is None:
        return 0
    for pad_id in (tokenizer.pad_token_id, getattr(tokenizer, "eos_token_id", None)):
        if pad_id is not None:
            return int(pad_id)
    if pad_value is None:
        raise ValueError("the tokenizer has neither a pad nor an end-of-text token; pass pad_value")
    return None


def _dtype(name: str, value: Any, allowed: tuple[str, ...]) -> str:
    """Returns the name of a dtype, which may be given by name or as a NumPy or torch dtype."""
    spelled = getattr(value, "__name__", str(value)).removeprefix("torch.").removesuffix("_")
    return choice(name, spelled if spelled in allowed else str(value), allowed)


def _number(name: str, value: Any) -> float:
    if isinstance(value, numbers.Integral):
        return integer(name, int(value), -(2**63))
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def _by_column(name: str, values: Any, check: Callable[[str, Any], T]) -> tuple[tuple[str, T], ...]:
    """Returns an option of the form `{column: value}` as checked pairs. Other forms give `()`."""
    if not isinstance(values, Mapping):
        return ()
    columns = column_names(name, values)
    return tuple((column, check(f"{name}[{column!r}]", values[column])) for column in columns)


def _only_by_column(
    name: str, values: Any, check: Callable[[str, Any], T]
) -> tuple[tuple[str, T], ...]:
    """Works as `_by_column`, for an option that has no other form."""
    if not isinstance(values, Mapping | None):
        raise TypeError(f"{name} must be a dict, not {values!r}")
    return _by_column(name, values, check)


def _mask_name(name: str, value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{name} must be a name or None, not {value!r}")
    return value


def _role(name: str, value: GivenRole) -> GivenRole:
    return choice(name, value, GIVEN_ROLES)

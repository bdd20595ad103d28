"""The roles that a column can have, and the ids that it belongs to.

Padding, cutting, packing, budgets and saving all follow from the role, which `classify.py` gives.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from padwise._errors import DataError
from padwise._schema.choosing import require_columns
from padwise._schema.names import (
    COMPANIONS,
    IGNORED_LABEL,
    INPUT_IDS,
    NO_WORD,
    OFFSET_MAPPING,
    SEQ_LENGTHS,
    SPECIAL_TOKENS_MASK,
    TOKEN_TYPE_IDS,
    WORD_IDS,
    check_tokenized,
    is_named_as_labels,
    shares_affix,
)
from padwise._schema.types import MAX_DEPTH, Leaf, Path
from padwise._util.messages import columns_option

GivenRole = Literal["tokens", "labels", "per_token", "features", "concat"]
GIVEN_ROLES: tuple[GivenRole, ...] = get_args(GivenRole)
Role = (
    GivenRole
    | Literal[
        "mask",  # The column is padded with 0.
        "values",  # The column is padded with 0, and gets a mask.
        "stacked",
        "objects",  # The column becomes a Python list.
    ]
)
#: The basis says why a column has its role.
Basis = Literal[
    "option",
    "name",
    "fit",  # The column has a name that applies only where the column fits the role.
    "guess",
]
#: The size of one level of features. This mirrors `Axis` in rust/core/src/recipe.rs.
Axis = int | Literal["longest", "equal"]


@dataclass(frozen=True)
class Column:
    """A column's role, and what else decides how the column is collated."""

    leaf: Leaf
    #: The path under which the column appears in a batch.
    key: Path
    role: Role
    basis: Basis = "name"
    #: The sizes of the innermost levels of lists, which belong to one token.
    features: tuple[Axis, ...] = ()
    #: The name of the mask that is made for this column, if it gets one.
    mask: str | None = None
    #: Whether that mask has the axes of the features too, and not just one value for each token.
    masks_features: bool = False
    #: The key of the ids that labels or per-token values belong to, if those ids exist.
    ids: Path | None = None
    #: The known name that makes this a per-token column, without prefix or suffix. For
    #: `query_attention_mask`, that is `attention_mask`.
    companion: str | None = None

    @property
    def name(self) -> str:
        return self.leaf.name

    @property
    def spellings(self) -> tuple[str, ...]:
        """Returns the names by which an option can refer to this column, the most exact first."""
        return self.name, ".".join(self.key), self.leaf.path[-1], self.key[-1]

    @property
    def is_padded(self) -> bool:
        return self.leaf.is_numeric and self.role not in ("stacked", "objects")

    @property
    def is_text(self) -> bool:
        """Returns whether the column is known to hold token ids, and not just guessed to."""
        return self.role == "tokens" and self.basis != "guess"

    @property
    def is_labels(self) -> bool:
        return self.role == "labels" or is_named_as_labels(self.key[-1])

    @property
    def is_offsets(self) -> bool:
        return self.key[-1].endswith(OFFSET_MAPPING)

    @property
    def needs_lengths_of_ids(self) -> bool:
        """Returns whether the column keeps its role only while its lengths match its ids'."""
        return self.role == "per_token" and self.basis == "fit"

    @property
    def null(self) -> int | None:
        """Returns the value that a null stands for, or None unless nulls are ordinary here."""
        return NO_WORD if self.companion == WORD_IDS else None

    @property
    def token_depth(self) -> int:
        """Returns the level of lists whose members are tokens.

        That is 0 if a row is a list of ids, and 1 if it is a list of passages of ids.
        """
        return self.leaf.depth - len(self.features) - 1

    def companion_key(self, name: str) -> Path:
        """Returns the key of this token column's companion `name`.

        The `attention_mask` of `query_input_ids` has the key `("query_attention_mask",)`.
        """
        own = self.key[-1]
        prefix = own.removesuffix(INPUT_IDS) if own.endswith(INPUT_IDS) else ""
        return (*self.key[:-1], prefix + name)

    def accompanied_by(self, other: "Column") -> bool:
        """Returns whether `other` has the key of one of this token column's companions.

        If the name of the ids does not end in `input_ids`, their companions have no prefix. So a
        plain `attention_mask` accompanies a column named `tokens`.
        """
        return other.key in map(self.companion_key, COMPANIONS)

    def default_pad(self, token: int | None, token_type: int) -> int | None:
        """Returns the value to pad with, given the pad values for ids and for token types."""
        if self.role == "tokens":
            return token
        if self.role in ("features", "concat"):
            return 0
        if self.is_labels and self.role in ("labels", "stacked", "per_token"):
            return IGNORED_LABEL
        if (self.companion or self.key[-1]).endswith(SPECIAL_TOKENS_MASK):
            return 1
        return {TOKEN_TYPE_IDS: token_type, WORD_IDS: NO_WORD}.get(self.companion or "", 0)


Columns = Mapping[Path, Column]


def prefixed_ids(key: Path, name: str, found: Collection[Path]) -> Path | None:
    """Returns the key of the ids that have the prefix which `key` has before `name`, if any do.

    For the key `query_labels` and the name `labels`, those ids are `query_input_ids`.
    """
    ids = (*key[:-1], key[-1].removesuffix(name) + INPUT_IDS)
    return ids if key[-1].endswith(name) and ids in found else None


def companion_name(key: Path, found: Collection[Path]) -> str | None:
    """Returns the name in `COMPANIONS` that `key` ends in, if ids with the same prefix exist."""
    return next((name for name in COMPANIONS if prefixed_ids(key, name, found)), None)


def axes_below(leaf: Leaf, depth: int, variable: Axis = "longest") -> tuple[Axis, ...]:
    """Returns the size of each level of lists inside the level `depth`, as feature axes.

    A level whose size the type does not fix gets `variable`.
    """
    return tuple(variable if size is None else size for size in leaf.sizes[depth + 1 :])


def _token_columns(columns: Columns) -> list[Column]:
    """Returns the columns of token ids. By its type, `seq_lengths` would pass for one."""
    return [ids for ids in columns.values() if ids.role == "tokens" and ids.key != (SEQ_LENGTHS,)]


def ids_for(column: Column, columns: Columns) -> Column | None:
    """Returns the token column that `column` belongs to, or None if that is not clear.

    The search goes outwards from the column's own struct, to the first level that has token
    columns. There it takes the one that shares a prefix or suffix with `column`, or the only one.
    """
    tokens = _token_columns(columns)
    tokens = [ids for ids in tokens if ids.is_text] or tokens
    for end in reversed(range(len(column.key))):
        near = [ids for ids in tokens if ids.key[:-1] == column.key[:end]]
        alike = [ids for ids in near if shares_affix(column.key[-1], ids.key[-1])]
        if alike:
            return max(alike, key=lambda ids: len(ids.key[-1]))
        if near:
            return near[0] if len(near) == 1 else None
    return None


def check_types(columns: Columns) -> None:
    """Raises `DataError` for lists that nest too deep, or for a type that a name rules out.

    For example, a column named `input_ids` must hold lists of numbers.
    """
    for column in columns.values():
        leaf = column.leaf
        if leaf.is_numeric and leaf.depth > MAX_DEPTH:
            raise DataError(
                f"column {leaf.name!r}: lists nest more than {MAX_DEPTH} deep; "
                f"{columns_option()} leaves a column out"
            )
        claimed = column.key[-1].endswith(INPUT_IDS) or companion_name(column.key, columns)
        if claimed and not (leaf.is_numeric and leaf.depth):
            advice = "each row needs a list of numbers"
            if leaf.kind == "text":
                advice = (
                    "parse lists that are stored as strings (json.loads), and tokenize text first"
                )
            raise DataError(
                f"column {leaf.name!r} holds {leaf.type}, not lists of numbers; {advice}"
            )


def main_column(columns: Columns) -> Column:
    """Returns the token column that stands for a row, as when a row's length is needed.

    That is `input_ids` if it exists, else the first token column that `roles` names, else the first
    token column. A column outside a struct comes before one inside.
    """
    tokens = _token_columns(columns)
    # If there is no token column, integer features serve as one, as they would under another name.
    features = (
        column for column in columns.values() if (column.role, column.basis) == ("features", "fit")
    )
    tokens = tokens or [column for column in features if column.mask and column.leaf.kind == "int"]
    if not tokens:
        check_types(columns)
        check_tokenized([column.leaf for column in columns.values()], expects_tokens=True)
        names = ", ".join(repr(column.name) for column in columns.values()) or "none"
        raise DataError(f"no column holds lists of token ids; the columns are: {names}")
    return min(
        tokens, key=lambda ids: (ids.key != (INPUT_IDS,), ids.basis != "option", len(ids.key))
    )


def named_or_main(columns: Columns, name: str | None) -> Column:
    if name is None:
        return main_column(columns)
    by_name = {column.name: column for column in columns.values()}
    require_columns(by_name, [name])
    return by_name[name]

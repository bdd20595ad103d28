"""Gives each column its role, from its name, its type and the options.

Padding, cutting, packing, budgets and saving all follow from the role.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal, get_args

import pyarrow as pa

from padwise._errors import DataError
from padwise._schema.names import (
    ATTENTION_MASK,
    BBOX,
    COMPANIONS,
    IGNORED_LABEL,
    IN_ANY_CASE,
    INPUT_IDS,
    LABEL_ALIASES,
    LABELS,
    NO_WORD,
    OFFSET_MAPPING,
    PER_TOKEN,
    SEGMENT_IDS,
    SEQ_LENGTHS,
    SPECIAL_TOKENS_MASK,
    TOKEN_TYPE_IDS,
    WORD_IDS,
    check_tokenized,
    fewest_feature_axes,
    is_named_as_labels,
    require_columns,
    shares_affix,
    suffix_of,
)
from padwise._schema.notes import notes_of
from padwise._schema.types import MAX_DEPTH, Leaf, Path, leaves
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


def classify(
    schema: pa.Schema,
    *,
    roles: Mapping[str, GivenRole] | None = None,
    stack: Collection[str] = (),
    misfits: Collection[str] = (),
) -> dict[Path, Column]:
    """Returns the columns of `schema`, struct members included, by their key in a batch.

    `misfits` names columns that have been found not to have the lengths of their ids.
    """
    columns = _by_options_and_names(schema, roles or {}, stack)
    tokenized = {name for name, note in notes_of(schema).items() if note.vocabulary}
    for key, column in columns.items():
        if column.name in tokenized and (column.role, column.basis) == ("tokens", "guess"):
            columns[key] = replace(column, basis="name")
    # The ids come first, since the other roles refer to them.
    columns = {key: _as_suffixed_ids(column, columns) or column for key, column in columns.items()}
    columns = {
        key: _beside_ids(column, columns, misfits) or _as_features(column, columns) or column
        for key, column in columns.items()
    }
    return {key: _with_ids(column, columns) for key, column in columns.items()}


def classify_by_fixed_names(
    schema: pa.Schema, *, roles: Mapping[str, GivenRole] | None = None, stack: Collection[str] = ()
) -> dict[Path, Column]:
    """Works like `classify`, but ignores names such as `bbox` that count only if a column fits."""
    columns = _by_options_and_names(schema, roles or {}, stack)
    return {key: _with_ids(column, columns) for key, column in columns.items()}


def _by_options_and_names(
    schema: pa.Schema, roles: Mapping[str, GivenRole], stack: Collection[str]
) -> dict[Path, Column]:
    """Returns the columns with the roles that the options give them, or else `_by_name`."""
    found = _keyed(schema)
    columns = {key: _by_name(leaf, key, found) for key, leaf in found.items()}
    for key, column in columns.items():
        role = next((roles[name] for name in column.spellings if name in roles), None)
        if column.leaf.is_numeric and not set(column.spellings).isdisjoint(stack):
            if role:
                raise ValueError(f"column {column.name!r} is named in both roles and stack")
            columns[key] = Column(column.leaf.unflattened(), key, "stacked", "option")
        elif role:
            columns[key] = _given(column, role)
    return columns


def _keyed(schema: pa.Schema) -> dict[Path, Leaf]:
    """Returns the leaves of `schema` by their key in a batch.

    The key is the leaf's path, with two exceptions, each of which applies if the new name is free.
    A known name in another letter case, such as `Labels`, is spelled as models expect it. And
    `label` or `label_ids`, in any case, becomes `labels`.
    """
    found = {leaf.path: leaf for leaf in leaves(schema)}
    keys = {path: path for path in found}
    taken = {path[:end] for path in found for end in range(1, len(path) + 1)}
    # An exact name comes before those that differ from it in case.
    by_exactness = sorted(found, key=lambda path: path[-1] not in IN_ANY_CASE)
    for known in IN_ANY_CASE:
        for path in by_exactness:
            renamed = (*path[:-1], LABELS if known in LABEL_ALIASES else known)
            if path[-1].strip().lower() == known and renamed not in taken:
                keys[path] = renamed
                taken.add(renamed)
    return {keys[path]: leaf for path, leaf in found.items()}


def _prefixed_ids(key: Path, name: str, found: Collection[Path]) -> Path | None:
    """Returns the key of the ids that have the prefix which `key` has before `name`, if any do.

    For the key `query_labels` and the name `labels`, those ids are `query_input_ids`.
    """
    ids = (*key[:-1], key[-1].removesuffix(name) + INPUT_IDS)
    return ids if key[-1].endswith(name) and ids in found else None


def _companion(key: Path, found: Collection[Path]) -> str | None:
    """Returns the name in `COMPANIONS` that `key` ends in, if ids with the same prefix exist."""
    return next((name for name in COMPANIONS if _prefixed_ids(key, name, found)), None)


def _by_name(leaf: Leaf, key: Path, found: Collection[Path]) -> Column:
    """Returns the column with the role that its name always implies, or else one for its type."""
    name, companion = key[-1], _companion(key, found)
    is_labels = is_named_as_labels(name)
    if leaf.kind == "null" and (name.endswith(INPUT_IDS) or companion):
        leaf = _as_lists(leaf)
    elif leaf.kind == "null" and is_labels:
        return Column(leaf, key, "stacked")
    if not leaf.is_numeric:
        return Column(leaf, key, "objects", "guess")
    if leaf.depth == 0:
        return Column(leaf, key, "stacked")
    if name == LABELS and leaf.kind == "float":
        return Column(leaf.unflattened(), key, "stacked", "guess")
    padded = Column(leaf, key, "values", features=_fixed_features(leaf, name))
    if name.endswith(INPUT_IDS):
        return replace(padded, role="tokens", mask=_mask_of_ids(name))
    if companion:
        ids = _prefixed_ids(key, companion, found)
        return replace(padded, role="per_token", ids=ids, companion=companion)
    if is_labels and leaf.kind == "int":
        return replace(padded, role="labels", ids=_prefixed_ids(key, LABELS, found))
    if name.endswith(("_mask", "_masks", TOKEN_TYPE_IDS)):
        return replace(padded, role="mask")
    if None not in leaf.sizes:
        return Column(leaf.unflattened(), key, "stacked", "guess")
    role: Role = "tokens" if leaf.kind == "int" else "values"
    return replace(padded, role=role, basis="guess", mask=f"{name}_mask")


def _as_lists(leaf: Leaf) -> Leaf:
    """Returns a column of nothing but nulls as one of lists, since it has no type of its own."""
    return Leaf.of(leaf.path, pa.list_(pa.null()))


def _mask_of_ids(name: str) -> str:
    prefix = name.removesuffix(INPUT_IDS)
    return f"{name}_mask" if prefix == name else prefix + ATTENTION_MASK


def _fixed_features(leaf: Leaf, name: str) -> tuple[Axis, ...]:
    """Returns the sizes of the innermost fixed-size lists, which belong to a single token.

    The outermost level is never one of them. Offsets count as pairs unless their type fixes a size.
    """
    inner = list(leaf.sizes[1:])
    if inner and name.endswith(OFFSET_MAPPING):
        return (inner[-1] or 2,)
    sizes: list[Axis] = []
    while inner and (size := inner.pop()) is not None:
        sizes.insert(0, size)
    return tuple(sizes)


def axes_below(leaf: Leaf, depth: int, variable: Axis = "longest") -> tuple[Axis, ...]:
    """Returns the size of each level of lists inside the level `depth`, as feature axes.

    A level whose size the type does not fix gets `variable`.
    """
    return tuple(variable if size is None else size for size in leaf.sizes[depth + 1 :])


def _given(column: Column, role: GivenRole) -> Column:
    """Returns `column` with the role that the `roles` option gives it."""
    leaf = _as_lists(column.leaf) if column.leaf.kind == "null" else column.leaf.unflattened()
    name = column.key[-1]
    given = Column(leaf, column.key, role, "option")
    if role == "per_token" and not leaf.is_numeric:
        return given
    if not (leaf.is_numeric and leaf.depth):
        raise DataError(
            f"column {leaf.name!r} holds {leaf.type}, but the role {role!r} needs lists of numbers"
        )
    if role in ("tokens", "features"):
        mask = _mask_of_ids(name) if role == "tokens" else f"{name}_mask"
        return replace(given, features=_fixed_features(leaf, name), mask=mask)
    if role == "concat":
        return replace(given, features=axes_below(leaf, 0, "equal"))
    return replace(given, ids=column.ids, companion=column.companion)


def _may_fit(column: Column) -> bool:
    """Returns whether the column's role is so far only a default, which its name may override."""
    return column.leaf.is_numeric and (column.basis == "guess" or column.role == "mask")


def _as_suffixed_ids(column: Column, columns: Columns) -> Column | None:
    """Returns a column such as `input_ids_chosen` as token ids, or None if it is no such column."""
    suffix = suffix_of(column.key[-1], INPUT_IDS)
    if not (suffix and column.basis == "guess" and column.leaf.kind == "int"):
        return None
    # Lists of a fixed size get no mask, so only a stored one could hide their padding.
    if not (column.mask or (*column.key[:-1], ATTENTION_MASK + suffix) in columns):
        return None
    features = _fixed_features(column.leaf, INPUT_IDS)
    return replace(column, role="tokens", basis="fit", features=features)


def _known_beside_ids(column: Column, columns: Columns) -> tuple[str, Column] | None:
    """Returns the known name that `column` has, and the ids that it belongs to by that name.

    For `labels_chosen`, those are `labels` and the column `input_ids_chosen`. The result is None if
    the name is not known or there are no such ids.
    """
    parent, own = column.key[:-1], column.key[-1]
    if own in PER_TOKEN:
        ids = ids_for(column, columns)
        return (own, ids) if ids and ids.is_text and ids.key[:-1] == parent else None
    for name in (*COMPANIONS, LABELS):
        if suffix := suffix_of(own, name):
            ids = columns.get((*parent, INPUT_IDS + suffix))
            return (name, ids) if ids and ids.is_text else None
    return None


def _beside_ids(column: Column, columns: Columns, misfits: Collection[str]) -> Column | None:
    """Returns `column` as labels or per-token values, if its name and type fit some ids."""
    if not (_may_fit(column) and (known := _known_beside_ids(column, columns))):
        return None
    (name, ids), leaf = known, column.leaf
    if name in (LABELS, WORD_IDS, SEGMENT_IDS) and leaf.kind != "int":
        return None
    if name == LABELS:
        features = _fixed_features(leaf, name)
        return replace(column, role="labels", basis="fit", features=features, ids=ids.key)
    features = axes_below(leaf, ids.token_depth)
    is_deep_enough = leaf.depth > ids.token_depth
    if not is_deep_enough or len(features) != (name in (BBOX, OFFSET_MAPPING)):
        return None
    if column.name in misfits:
        return None
    # The column keeps the mask that its type gave it, and that mask keeps its shape.
    return replace(
        column,
        role="per_token",
        basis="fit",
        features=features,
        masks_features=features != column.features,
        ids=ids.key,
        companion=name,
    )


def _as_features(column: Column, columns: Columns) -> Column | None:
    """Returns `column` as features if it is named like images or audio, and the data has text."""
    if not (_is_features_by_name(column) and column.is_padded):
        return None
    # If the data has no tokens or labels, the options for text can only be meant for this column.
    others = (other for other in columns.values() if not _is_features_by_name(other))
    if not any(other.role in ("tokens", "labels") for other in others):
        return None
    return replace(column, role="features", basis="fit")


def _is_features_by_name(column: Column) -> bool:
    fewest_axes = fewest_feature_axes(column.key[-1])
    return _may_fit(column) and fewest_axes is not None and column.leaf.depth >= fewest_axes


def _with_ids(column: Column, columns: Columns) -> Column:
    """Returns `column` with its ids, and with the axes beyond those of the ids as its features.

    This applies to token types, and to a column that `roles` names as "labels" or "per_token".
    Other columns are returned unchanged.
    """
    is_given = column.basis == "option" and column.role != "stacked"
    is_tabular = column.companion == TOKEN_TYPE_IDS  # TAPAS has seven types for each token.
    if not ((is_given and column.role in ("labels", "per_token")) or is_tabular):
        return column
    leaf, ids = column.leaf, ids_for(column, columns)
    depth = ids.token_depth if ids and ids.token_depth < leaf.depth else 0
    features = axes_below(leaf, depth) if leaf.is_numeric else ()
    if column.role == "labels" or not is_given:
        return replace(column, features=features if ids or is_given else column.features)
    if ids is None:
        raise DataError(
            f'column {column.name!r} has the role "per_token", but no one column holds its '
            f"ids; name them {INPUT_IDS!r}, or give both names one prefix, as in "
            f"'query_{INPUT_IDS}' and 'query_{column.key[-1]}'"
        )
    if ids.token_depth and not leaf.is_numeric:
        raise DataError(f"column {column.name!r} holds no numbers, so its ids cannot be nested")
    known = _known_beside_ids(column, columns)
    companion = column.companion or (known[0] if known and known[0] != LABELS else None)
    if column.key[-1] == WORD_IDS:
        companion = WORD_IDS
    return replace(column, features=features, ids=ids.key, companion=companion)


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
        claimed = column.key[-1].endswith(INPUT_IDS) or _companion(column.key, columns)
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

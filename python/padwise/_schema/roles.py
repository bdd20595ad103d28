"""Gives each column its role, from its name, its type and the options.

Padding, cutting, packing, budgets and saving all follow from the role.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, get_args

import pyarrow as pa

from padwise._errors import DataError
from padwise._schema.names import (
    ATTENTION_MASK,
    BBOX,
    COMPANIONS,
    IGNORED_LABEL,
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
from padwise._schema.types import MAX_DEPTH, Leaf, Path, leaves
from padwise._util.messages import columns_option

GivenRole = Literal["tokens", "labels", "per_token", "features", "concat"]
GIVEN_ROLES: tuple[GivenRole, ...] = get_args(GivenRole)
Role = (
    GivenRole
    | Literal[
        "mask",  # padded with 0
        "values",  # padded with 0, with a mask
        "stacked",
        "objects",  # a Python list
    ]
)
Basis = Literal[
    "option",
    "name",
    "fit",  # a name that applies only where the column fits the role
    "guess",
]
#: `Axis` in rust/core/src/recipe.rs.
Axis = int | Literal["longest", "equal"]


@dataclass(frozen=True)
class Column:
    leaf: Leaf
    #: Where it goes in a batch.
    key: Path
    role: Role
    basis: Basis = "name"
    #: The innermost levels, which belong to one token.
    features: tuple[Axis, ...] = ()
    #: The name of the mask that it gets, and whether that has the axes of the features too.
    mask: str | None = None
    masks_features: bool = False
    #: For labels and what is per token: the key of its ids, if they exist.
    ids: Path | None = None
    #: For what is per token by name: that name, without prefix or suffix.
    companion: str | None = None

    @property
    def name(self) -> str:
        return self.leaf.name

    @property
    def spellings(self) -> tuple[str, ...]:
        """The names by which an option can refer to it, the most exact first."""
        return self.name, ".".join(self.key), self.leaf.path[-1], self.key[-1]

    @property
    def is_padded(self) -> bool:
        return self.leaf.is_numeric and self.role not in ("stacked", "objects")

    @property
    def is_text(self) -> bool:
        """Whether it is known to hold token ids."""
        return self.role == "tokens" and self.basis != "guess"

    @property
    def is_labels(self) -> bool:
        return self.role == "labels" or is_named_as_labels(self.key[-1])

    @property
    def is_offsets(self) -> bool:
        return self.key[-1].endswith(OFFSET_MAPPING)

    @property
    def needs_lengths_of_ids(self) -> bool:
        """Whether it has its role only while its lengths are those of its ids."""
        return self.role == "per_token" and self.basis == "fit"

    @property
    def null(self) -> int | None:
        """What a null stands for, if it is an ordinary value of this column."""
        return NO_WORD if self.companion == WORD_IDS else None

    @property
    def token_depth(self) -> int:
        """The level of lists whose members are tokens: 0 unless lists nest."""
        return self.leaf.depth - len(self.features) - 1

    def companion_key(self, name: str) -> Path:
        """The key of this token column's companion `name`."""
        own = self.key[-1]
        prefix = own.removesuffix(INPUT_IDS) if own.endswith(INPUT_IDS) else ""
        return (*self.key[:-1], prefix + name)

    def accompanied_by(self, other: "Column") -> bool:
        """Also true of `attention_mask` and the like, if the ids go by another name."""
        return other.key in map(self.companion_key, COMPANIONS)

    def default_pad(self, token: int | None, token_type: int) -> int | None:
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
    """Works as `classify`, but ignores the names that apply only where a column fits, as `bbox`."""
    columns = _by_options_and_names(schema, roles or {}, stack)
    return {key: _with_ids(column, columns) for key, column in columns.items()}


def _by_options_and_names(
    schema: pa.Schema, roles: Mapping[str, GivenRole], stack: Collection[str]
) -> dict[Path, Column]:
    found = {leaf.path: leaf for leaf in leaves(schema)}
    named = (_by_name(leaf, key, found) for key, leaf in _keyed(found))
    columns = {column.key: column for column in named}
    for key, column in columns.items():
        role = next((roles[name] for name in column.spellings if name in roles), None)
        if column.leaf.is_numeric and not set(column.spellings).isdisjoint(stack):
            if role:
                raise ValueError(f"column {column.name!r} is named in both roles and stack")
            columns[key] = Column(column.leaf.unflattened(), key, "stacked", "option")
        elif role:
            columns[key] = _given(column, role)
    return columns


def _keyed(found: Mapping[Path, Leaf]) -> Iterable[tuple[Path, Leaf]]:
    keys = {path: path for path in found}
    taken = {path[:end] for path in found for end in range(1, len(path) + 1)}
    for alias in LABEL_ALIASES:
        for path in found:
            if path[-1] == alias and (renamed := (*path[:-1], LABELS)) not in taken:
                keys[path] = renamed
                taken.add(renamed)
    return zip(keys.values(), found.values(), strict=True)


def _prefixed_ids(key: Path, name: str, found: Collection[Path]) -> Path | None:
    ids = (*key[:-1], key[-1].removesuffix(name) + INPUT_IDS)
    return ids if key[-1].endswith(name) and ids in found else None


def _companion(key: Path, found: Collection[Path]) -> str | None:
    return next((name for name in COMPANIONS if _prefixed_ids(key, name, found)), None)


def _by_name(leaf: Leaf, key: Path, found: Collection[Path]) -> Column:
    """By the names that always apply, and else by type."""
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
    """A column of nothing but nulls has no type of its own."""
    return Leaf.of(leaf.path, pa.list_(pa.null()))


def _mask_of_ids(name: str) -> str:
    prefix = name.removesuffix(INPUT_IDS)
    return f"{name}_mask" if prefix == name else prefix + ATTENTION_MASK


def _fixed_features(leaf: Leaf, name: str) -> tuple[Axis, ...]:
    inner = list(leaf.sizes[1:])
    if inner and name.endswith(OFFSET_MAPPING):
        return (inner[-1] or 2,)
    sizes: list[Axis] = []
    while inner and (size := inner.pop()) is not None:
        sizes.insert(0, size)
    return tuple(sizes)


def axes_below(leaf: Leaf, depth: int, variable: Axis = "longest") -> tuple[Axis, ...]:
    """The levels within the lists at `depth`, as features."""
    return tuple(variable if size is None else size for size in leaf.sizes[depth + 1 :])


def _given(column: Column, role: GivenRole) -> Column:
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
    return column.leaf.is_numeric and (column.basis == "guess" or column.role == "mask")


def _as_suffixed_ids(column: Column, columns: Columns) -> Column | None:
    suffix = suffix_of(column.key[-1], INPUT_IDS)
    if not (suffix and column.basis == "guess" and column.leaf.kind == "int"):
        return None
    # Lists of a fixed size get no mask, so only a stored one could hide their padding.
    if not (column.mask or (*column.key[:-1], ATTENTION_MASK + suffix) in columns):
        return None
    features = _fixed_features(column.leaf, INPUT_IDS)
    return replace(column, role="tokens", basis="fit", features=features)


def _known_beside_ids(column: Column, columns: Columns) -> tuple[str, Column] | None:
    """The name that `column` is known by, and the ids that it then belongs to."""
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
    # It keeps the mask that its type gives it, in that shape.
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
    if not (_is_features_by_name(column) and column.is_padded):
        return None
    # Beside no text, the text options can only be meant for this column.
    others = (it for it in columns.values() if not _is_features_by_name(it))
    if not any(it.role in ("tokens", "labels") for it in others):
        return None
    return replace(column, role="features", basis="fit")


def _is_features_by_name(column: Column) -> bool:
    fewest_axes = fewest_feature_axes(column.key[-1])
    return _may_fit(column) and fewest_axes is not None and column.leaf.depth >= fewest_axes


def _with_ids(column: Column, columns: Columns) -> Column:
    """Finds the ids of a column whose further axes are features, and so which axes those are."""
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


def ids_for(column: Column, columns: Columns) -> Column | None:
    """The ids that `column` goes with: by a shared prefix or suffix, or as the only ones near."""
    tokens = [it for it in columns.values() if it.role == "tokens" and it.key != (SEQ_LENGTHS,)]
    tokens = [it for it in tokens if it.is_text] or tokens
    for end in reversed(range(len(column.key))):
        near = [it for it in tokens if it.key[:-1] == column.key[:end]]
        alike = [it for it in near if shares_affix(column.key[-1], it.key[-1])]
        if alike:
            return max(alike, key=lambda it: len(it.key[-1]))
        if near:
            return near[0] if len(near) == 1 else None
    return None


def check_types(columns: Columns) -> None:
    """Refuses a column that its name claims but its type rules out."""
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
    """`input_ids`, else the first token column, of those that `roles` names if it names any."""
    tokens = [it for it in columns.values() if it.role == "tokens" and it.key != (SEQ_LENGTHS,)]
    # Without any, integer features serve, as they would under another name.
    features = (it for it in columns.values() if (it.role, it.basis) == ("features", "fit"))
    tokens = tokens or [it for it in features if it.mask and it.leaf.kind == "int"]
    if not tokens:
        check_types(columns)
        check_tokenized([it.leaf for it in columns.values()], expects_tokens=True)
        names = ", ".join(repr(column.name) for column in columns.values()) or "none"
        raise DataError(f"no column holds lists of token ids; the columns are: {names}")
    return min(tokens, key=lambda it: (it.key != (INPUT_IDS,), it.basis != "option", len(it.key)))


def named_or_main(columns: Columns, name: str | None) -> Column:
    if name is None:
        return main_column(columns)
    by_name = {column.name: column for column in columns.values()}
    require_columns(by_name, [name])
    return by_name[name]

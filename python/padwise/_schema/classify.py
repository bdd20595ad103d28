"""Gives each column its role, from its name, its type and the options."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import pyarrow as pa

from padwise._errors import DataError
from padwise._schema.names import (
    ATTENTION_MASK,
    BBOX,
    COMPANIONS,
    IN_ANY_CASE,
    INPUT_IDS,
    LABEL_ALIASES,
    LABELS,
    OFFSET_MAPPING,
    PER_TOKEN,
    SEGMENT_IDS,
    TOKEN_TYPE_IDS,
    WORD_IDS,
    fewest_feature_axes,
    is_named_as_labels,
    suffix_of,
)
from padwise._schema.notes import notes_of
from padwise._schema.roles import (
    Axis,
    Column,
    Columns,
    GivenRole,
    Role,
    axes_below,
    companion_name,
    ids_for,
    prefixed_ids,
)
from padwise._schema.types import Leaf, Path, leaves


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


def _by_name(leaf: Leaf, key: Path, found: Collection[Path]) -> Column:
    """Returns the column with the role that its name always implies, or else one for its type."""
    name, companion = key[-1], companion_name(key, found)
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
        ids = prefixed_ids(key, companion, found)
        return replace(padded, role="per_token", ids=ids, companion=companion)
    if is_labels and leaf.kind == "int":
        return replace(padded, role="labels", ids=prefixed_ids(key, LABELS, found))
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

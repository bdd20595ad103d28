"""The policy under which a loader state of each version finishes its epoch."""

import re
from collections import ChainMap
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from padwise._collate.collator import Collator
from padwise._collate.cost import TokenCost, TokenCosts
from padwise._collate.rules import Rules
from padwise._data import huggingface
from padwise._data.packs import is_packable, packed_columns
from padwise._data.source_view import SourceView
from padwise._data.view import View
from padwise._data.zipped import Zipped
from padwise._schema.classify import classify_by_fixed_names
from padwise._schema.metadata import unasked_columns
from padwise._schema.names import SEQ_LENGTHS
from padwise._schema.roles import Column, main_column
from padwise._schema.types import Path
from padwise._stream.policy import CURRENT, Policy

#: New states have this version.
VERSION = 3

_STEPS_THAT_VERSION_1_KEPT_WHOLE = re.compile(r".*(Take|Skip|Step|Cycling|Horizontally).*")


def policy_of(version: object) -> Policy:
    if not isinstance(version, int) or version not in _POLICIES:
        raise ValueError(
            f"the state has version {version!r}, but this padwise reads up to version {VERSION}: "
            "upgrade padwise"
        )
    return _POLICIES[version]


def policies_that_wrote(version: int) -> list[Policy]:
    """Returns each policy that may have written the setup of a state of this version.

    Before version 3, a choice of columns could leave out `seq_lengths`, which a checksum of the
    same rows now covers. The state does not say whether it did.
    """
    policy = policy_of(version)
    if version >= 3:
        return [policy]

    def read_row(view: View, position: int) -> dict[str, Any]:
        row = policy.read_row(view, position)
        return {name: value for name, value in row.items() if name != SEQ_LENGTHS}

    return [policy, replace(policy, read_row=read_row)]


class _Version1Rules(Rules):
    """Version 1 knew only the column names that always apply."""

    def _with_roles(self, schema: pa.Schema, misfits: Collection[str]) -> dict[Path, Column]:
        roles, stack = dict(self.options.roles), self.options.stack
        return classify_by_fixed_names(schema, roles=roles, stack=stack)


def _version_1_costs(collate_fn: object, view: View, names: Sequence[str] | None) -> TokenCosts:
    """Version 1 counted one axis of the main column."""
    if not isinstance(collate_fn, Collator):
        main = main_column(classify_by_fixed_names(view.schema))
        return [TokenCost(view.lengths(main.leaf))]
    if type(collate_fn)._build is Collator._build:
        recipe = _Version1Rules(collate_fn._options, view).build().finish()
    else:  # A converted collator has rules of its own, which have not changed.
        recipe = collate_fn._recipe(view)
    return [recipe.cost(view, collate_fn._main_column(view, recipe))._replace(axes=())]


def _version_2_row(view: View, position: int) -> dict[str, Any]:
    """Before version 3, neither a partition nor a pandas index gave a column unasked."""
    row, unasked = view.row(position), unasked_columns(view.schema)
    return {name: value for name, value in row.items() if name not in unasked}


def _version_1_row(view: View, position: int) -> dict[str, Any]:
    """In version 1, packs held fewer columns, and any labels held the separator after a target."""
    if isinstance(view, Zipped):
        values = ChainMap(*(_version_1_row(part, position) for part in view.parts))
        return {name: values[name] for name in view.fields if name in values}
    assert isinstance(view, SourceView)
    if view.packs is not None:
        return _version_1_packs(view).row(position)
    fragment, row = view.source.locate(int(view.source_rows([position])[0]))
    current = _version_2_row(view, position)
    if fragment.copied_from is None:
        return current
    old = _version_1_row(fragment.copied_from, row)
    return {name: old[name] for name in current if name in old}


def _version_1_packs(view: SourceView) -> SourceView:
    assert view.packs is not None
    columns = classify_by_fixed_names(view.source.schema)
    names = [column.name for column in columns.values() if is_packable(column)]
    packed = packed_columns(columns, view.packed.keys() & names, view.packs.options.separator)
    old = SourceView(view.source, view.order, view.packs)
    vars(old)["packed"] = {name: replace(column, ids=None) for name, column in packed.items()}
    return old


def _version_1_shards(dataset: Any, shares: int) -> int:
    """Version 1 cut an `IterableDataset` into all of its shards, unless a few steps forbade it."""
    names = (type(step).__name__ for step in huggingface.steps_of(dataset))
    is_whole = shares == 1 or any(map(_STEPS_THAT_VERSION_1_KEPT_WHOLE.fullmatch, names))
    return 1 if is_whole else int(dataset.num_shards)


_VERSION_2 = Policy(
    counts_all_columns=False,
    checks_size_of_mix=False,
    minds_padding=False,
    spreads_shares=False,
    keeps_splits=False,
    mixes_long_parts=False,
    infers_chats=False,
    read_row=_version_2_row,
)
_POLICIES = {
    VERSION: CURRENT,
    2: _VERSION_2,
    1: replace(
        _VERSION_2,
        equal_epochs=False,
        balanced_steps=False,
        shares_by_rows=False,
        limits_shuffle_bytes=False,
        records_widths=False,
        costs=_version_1_costs,
        read_row=_version_1_row,
        iterable_shards=_version_1_shards,
    ),
}

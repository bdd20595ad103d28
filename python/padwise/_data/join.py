"""Joining views end to end."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from padwise._data.packs import Packs
from padwise._data.project import parts_of, plain, rules_of, with_columns, zipped
from padwise._data.source import Source, join, join_orders
from padwise._data.source_view import SourceView
from padwise._data.view import View
from padwise._data.zipped import Zipped
from padwise._schema.unify import unify_schemas
from padwise._util import Integers


def joined(views: Sequence[View]) -> View:
    """The rows of all. They act as stored rows, also where they are packs."""
    if all(isinstance(view, SourceView) and not view.packs for view in views):
        return _joined_rows([plain(view) for view in views])
    # A file without rows may have no columns either.
    schemas = [(f"source {at}", view.schema) for at, view in enumerate(views) if view.fields]
    schema = unify_schemas(schemas)
    parts = [parts_of(view) for view in views if view.fields]
    # Columns stay together where they share a part in every view.
    groups: dict[tuple[SourceView, ...], list[str]] = {}
    for name in schema.names:
        holders = tuple(next(part for part in own if name in part.fields) for own in parts)
        groups.setdefault(holders, []).append(name)
    narrowed = ([_narrowed(part, names) for part in holders] for holders, names in groups.items())
    return zipped([_joined_parts(group) for group in narrowed], schema)


def _narrowed(part: SourceView, names: Sequence[str]) -> SourceView:
    view = with_columns(part, names)
    return view.parts[0] if isinstance(view, Zipped) and len(view.parts) == 1 else plain(view)


def _joined_rows(views: Sequence[SourceView]) -> SourceView:
    if len(views) == 1 and views[0].order is views[0].source.order:
        return views[0]
    return SourceView.of(join([(view.source.fragments, view.order) for view in views]))


def _joined_parts(parts: Sequence[SourceView]) -> SourceView:
    if any(part.packs for part in parts) and all(it.packs or _can_be_packs(it) for it in parts):
        view = _joined_packs(parts)
        if all(_keeps_rules(part, view) for part in parts):
            return view
    return _joined_rows([plain(part) for part in parts])


def _can_be_packs(rows: SourceView) -> bool:
    """Whether each row stays as it is, if it is read as a pack of one document."""
    leaves = rows.fields.values()
    if any(not it.is_numeric or None in it.sizes[1:] or rows.stored(it).has_nulls for it in leaves):
        return False
    first, *others = map(rows.lengths, leaves)
    return all(np.array_equal(first, other) for other in others)


def _keeps_rules(part: SourceView, view: SourceView) -> bool:
    own, common = rules_of(part, {}), rules_of(view, {})
    if not (part.packs and part.packs.options.separator is not None):
        return bool(common) and all(own[name][:2] == common[name][:2] for name in own)
    return own == common


def _joined_packs(parts: Sequence[SourceView]) -> SourceView:
    like = next(part.packs for part in parts if part.packs)
    packs = [part.packs or _as_packs(part, like) for part in parts]
    first_rows = accumulate((int(part.source.starts[-1]) for part in parts), initial=0)
    first_pieces = accumulate((len(it.rows) for it in packs), initial=0)
    separators = tuple(
        separator
        for part, own in zip(parts, packs, strict=True)
        for separator in own.separators_of(len(part.source.fragments))
    )
    largest = max((it for it in separators if it is not None), default=None)
    starts: Integers | None = None
    if any(it.starts is not None for it in packs):
        own = [np.zeros_like(it.rows) if it.starts is None else it.starts for it in packs]
        starts = np.concatenate(own)
    ends = (it.offsets[1:] + first for it, first in zip(packs, first_pieces, strict=False))
    common = replace(
        like,
        offsets=np.concatenate([[0], *ends]),
        rows=np.concatenate([it.rows + at for it, at in zip(packs, first_rows, strict=False)]),
        starts=starts,
        sizes=np.concatenate([it.sizes for it in packs]),
        options=replace(like.options, separator=largest),
        separators=separators,
    )
    orders = [part.order if part.packs else None for part in parts]
    order = join_orders(orders, [len(it.sizes) for it in packs])
    fragments = [fragment for part in parts for fragment in part.source.fragments]
    return SourceView(Source(fragments), order, common)


def _as_packs(rows: SourceView, like: Packs) -> Packs:
    return replace(
        like,
        offsets=np.arange(len(rows) + 1, dtype=np.int64),
        rows=rows.source_rows(range(len(rows))),
        starts=None,
        sizes=rows.lengths(next(iter(rows.fields.values()))),
        options=replace(like.options, separator=None),
        separators=None,
    )

"""Joins views end to end."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pyarrow as pa

from padwise._data.packs import Packs
from padwise._data.project import parts_of, plain, rules_of, with_columns, with_part, zipped
from padwise._data.source import Source
from padwise._data.source_view import SourceView
from padwise._data.view import View
from padwise._data.zipped import Zipped
from padwise._schema.implied import ids_that_imply, implied_column, implied_fields
from padwise._schema.unify import unify_schemas
from padwise._util import Integers


def joined(views: Sequence[View]) -> View:
    """Returns one view with the rows of all `views`, one view after another.

    Packs act as ordinary stored rows in the result, so its `packs` is None.
    """
    if all(isinstance(view, SourceView) and not view.packs for view in views):
        return _joined_rows([plain(view) for view in views])
    # A file without rows may have no columns either.
    schemas = [
        (f"source {number}", view.schema) for number, view in enumerate(views) if view.fields
    ]
    schema = unify_schemas(schemas)
    parts = [parts_of(_with_implied(view, schema)) for view in views if view.fields]
    # Columns stay together where they share a part in every view.
    groups: dict[tuple[SourceView, ...], list[str]] = {}
    for name in schema.names:
        holders = tuple(next(part for part in own if name in part.fields) for own in parts)
        groups.setdefault(holders, []).append(name)
    narrowed = ([_narrowed(part, names) for part in holders] for holders, names in groups.items())
    return zipped([_joined_parts(group) for group in narrowed], schema)


def _with_implied(view: View, schema: pa.Schema) -> View:
    """Returns `view` with the columns of `schema` that it lacks, but that its ids imply."""
    for field in implied_fields(view.schema, schema):
        lengths = view.lengths(view.fields[str(ids_that_imply(field.name))])
        column = pa.record_batch({field.name: implied_column(field, lengths)})
        view = with_part(view, SourceView.of_batches([column]))
    return view


def _narrowed(part: SourceView, names: Sequence[str]) -> SourceView:
    """Returns the columns `names` of `part` as one `SourceView`, copying them if necessary."""
    view = with_columns(part, names)
    return view.parts[0] if isinstance(view, Zipped) and len(view.parts) == 1 else plain(view)


def _joined_rows(views: Sequence[SourceView]) -> SourceView:
    """Joins views that have no packs, without copying their rows."""
    if len(views) == 1 and views[0].order is views[0].source.order:
        return views[0]
    fragments = [fragment for view in views for fragment in view.source.fragments]
    rows = [int(view.source.starts[-1]) for view in views]
    return SourceView.of(Source(fragments, _joined_orders([view.order for view in views], rows)))


def _joined_orders(orders: Sequence[Integers | None], counts: Sequence[int]) -> Integers | None:
    """Concatenates orders, shifting each one past the items of those before it.

    Order `i` picks among `counts[i]` items, and None picks all of them in turn. For example, the
    orders `[1, 0]` and None with 2 items each give `[1, 0, 2, 3]`.
    """
    if len(orders) == 1 or all(order is None for order in orders):
        return orders[0]
    shifted = zip(orders, counts, accumulate(counts, initial=0), strict=False)
    return np.concatenate(
        [first + (np.arange(count) if order is None else order) for order, count, first in shifted]
    )


def _joined_parts(parts: Sequence[SourceView]) -> SourceView:
    """Joins views as packs if that changes no value, and otherwise copies the packs to rows."""
    if any(part.packs for part in parts) and all(
        part.packs or _can_be_packs(part) for part in parts
    ):
        view = _joined_packs(parts)
        if all(_keeps_rules(part, view) for part in parts):
            return view
    return _joined_rows([plain(part) for part in parts])


def _can_be_packs(rows: SourceView) -> bool:
    """Returns whether each row would stay unchanged if it were read as a pack of one document."""
    leaves = rows.fields.values()
    if any(
        not leaf.is_numeric or None in leaf.sizes[1:] or rows.stored(leaf).has_nulls
        for leaf in leaves
    ):
        return False
    first, *others = map(rows.lengths, leaves)
    return all(np.array_equal(first, other) for other in others)


def _keeps_rules(part: SourceView, view: SourceView) -> bool:
    """Returns whether the packed columns of `part` get the same values in the joined `view`.

    If `part` has no separator, the rules for separators do not matter, so only the features and the
    value for nulls are compared.
    """
    own, common = rules_of(part), rules_of(view)
    if not (part.packs and part.packs.options.separator is not None):
        return bool(common) and all(own[name][:2] == common[name][:2] for name in own)
    return own == common


def _joined_packs(parts: Sequence[SourceView]) -> SourceView:
    """Joins the pack plans of `parts` into one plan over all of their fragments."""
    # The options of "best_fit" come first, since a split must not part the pieces of its documents.
    like = min(
        (part.packs for part in parts if part.packs),
        key=lambda own: own.options.strategy == "concat",
    )
    packs = [part.packs or _as_packs(part, like) for part in parts]
    first_rows = accumulate((int(part.source.starts[-1]) for part in parts), initial=0)
    first_pieces = accumulate((len(plan.rows) for plan in packs), initial=0)
    separators = tuple(
        separator
        for part, own in zip(parts, packs, strict=True)
        for separator in own.separators_of(len(part.source.fragments))
    )
    largest = max((token for token in separators if token is not None), default=None)
    starts: Integers | None = None
    if any(plan.starts is not None for plan in packs):
        own = [np.zeros_like(plan.rows) if plan.starts is None else plan.starts for plan in packs]
        starts = np.concatenate(own)
    ends = (plan.offsets[1:] + first for plan, first in zip(packs, first_pieces, strict=False))
    common = replace(
        like,
        offsets=np.concatenate([[0], *ends]),
        rows=np.concatenate(
            [plan.rows + first for plan, first in zip(packs, first_rows, strict=False)]
        ),
        starts=starts,
        sizes=np.concatenate([plan.sizes for plan in packs]),
        options=replace(like.options, separator=largest),
        separators=separators,
    )
    orders = [part.order if part.packs else None for part in parts]
    order = _joined_orders(orders, [len(plan.sizes) for plan in packs])
    fragments = [fragment for part in parts for fragment in part.source.fragments]
    return SourceView(Source(fragments), order, common)


def _as_packs(rows: SourceView, like: Packs) -> Packs:
    """Returns a plan that makes each row a pack of one document, without a separator."""
    return replace(
        like,
        offsets=np.arange(len(rows) + 1, dtype=np.int64),
        rows=rows.source_rows(range(len(rows))),
        starts=None,
        sizes=rows.lengths(next(iter(rows.fields.values()))),
        options=replace(like.options, separator=None),
        separators=None,
    )

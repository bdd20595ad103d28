"""Selects, renames and adds the columns of a view."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from padwise._data.fragment import Fragment
from padwise._data.source import Source
from padwise._data.source_view import SourceView
from padwise._data.view import View
from padwise._data.zipped import Zipped
from padwise._errors import DataError
from padwise._schema.choosing import require_columns
from padwise._schema.metadata import projected_schema
from padwise._schema.names import SEQ_LENGTHS
from padwise._schema.types import list_array

#: Maps the old name of each column to keep to its new name, in the order of the result.
Names = Mapping[str, str]


def with_columns(view: View, names: Sequence[str]) -> View:
    return projected(view, {name: name for name in require_columns(view.fields, names)})


def projected(view: View, names: Names) -> View:
    """Returns a view of the columns that are keys of `names`, each under its new name."""
    parts = [
        projection
        for part in parts_of(view, SEQ_LENGTHS in names)
        for projection in _projected(part, {old: names[old] for old in names if old in part.fields})
    ]
    return zipped(parts, projected_schema(view.schema, names))


def with_part(view: View, part: SourceView) -> View:
    """Returns a view with the columns of `view`, followed by those of `part`."""
    own = projected_schema(view.schema, {name: name for name in view.fields})
    return zipped([*parts_of(view), part], pa.schema([*own, *part.schema], own.metadata))


def zipped(parts: Sequence[SourceView], schema: pa.Schema) -> View:
    """Returns `parts` side by side as one view, in which packs act as stored rows."""
    return parts[0] if len(parts) == 1 and not parts[0].packs else Zipped(parts, schema)


def plain(view: View) -> SourceView:
    """Returns the rows as a `SourceView` without packs, copying them unless `view` is one."""
    if isinstance(view, SourceView) and not view.packs:
        return view
    return SourceView.of_fragment(Fragment(list(view.batches()), copied_from=view))


def parts_of(view: View, with_boundaries: bool = True) -> Sequence[SourceView]:
    """Returns the `SourceView`s that hold the columns of `view`.

    A packed view gives its `seq_lengths` as a separate part, which then acts like any stored
    column. That part is not built if `with_boundaries` is false.
    """
    if isinstance(view, Zipped):
        return view.parts
    assert isinstance(view, SourceView)
    if not (view.packs and view.packs.options.boundaries):
        return [view]
    packs = replace(view.packs, options=replace(view.packs.options, boundaries=False))
    tokens = SourceView(view.source, view.order, packs)
    return [tokens, _boundaries(view)] if with_boundaries else [tokens]


def _boundaries(view: SourceView) -> SourceView:
    """Returns a view that stores the `seq_lengths` column of a packed view."""
    packs = view.packs
    assert packs is not None
    any_column = next(iter(view.packed.values())).column.leaf
    pieces = SourceView(view.source, packs.rows, None).lengths(any_column)
    pieces += packs.options.separator is not None
    if packs.starts is not None:
        pieces -= packs.starts
    # Only the last piece of a pack can end before its document does.
    pieces[packs.offsets[1:] - 1] -= np.add.reduceat(pieces, packs.offsets[:-1]) - packs.sizes
    lengths = pa.array(pieces, pa.int32())
    lists = list_array(view.fields[SEQ_LENGTHS].type, packs.offsets, lengths)
    batch = pa.record_batch({SEQ_LENGTHS: lists})
    return SourceView(Source([Fragment([batch])]), view.order, None)


def _projected(part: SourceView, names: Names) -> list[SourceView]:
    """Selects and renames columns of one part, and returns the parts that then hold them."""
    if not names:
        return []
    fragments = [fragment.projected(names) for fragment in part.source.fragments]
    if part.packs is None:
        return [SourceView.of(Source(fragments, part.order))]
    packs = replace(part.packs, names=tuple(names.values()))
    trial = SourceView(Source(fragments), part.order, packs)
    before, after = rules_of(part, names), rules_of(trial)
    kept = {old: new for old, new in names.items() if before[old] == after.get(new)}
    if kept == names:
        return [trial]
    # Column names decide what a packed column holds at a separator. The columns whose rules would
    # change under the new names are copied, so that they keep their values.
    changed = {old: new for old, new in names.items() if old not in kept}
    batches = [batch.select(list(changed)) for batch in part.batches()]
    copy = Fragment(batches, copied_from=part).projected(changed)
    return [*_projected(part, kept), SourceView.of_fragment(copy)]


def rules_of(part: SourceView, names: Names | None = None) -> dict[str, tuple[object, ...]]:
    """Returns the rules that decide the values of each packed column, so they can be compared.

    A rule is the column's features, its value for a null, its value at a separator, and the name of
    the ids that its labels are compared with. If `names` is given, that last name is translated
    through it, and is `NotImplemented` if `names` drops those ids.
    """
    try:
        packed = part.packed
    except DataError:  # No column of ids is left.
        return {}
    if names is None:
        names = {name: name for name in packed}
    return {
        name: (
            rule.column.features,
            rule.column.null,
            rule.at_separator,
            rule.ids and names.get(rule.ids.name, NotImplemented),
        )
        for name, rule in packed.items()
    }

"""Finds the columns that a user has chosen by name, and those that must come with them."""

from collections.abc import Collection, Iterable

import pyarrow as pa

from padwise._errors import DataError
from padwise._schema.metadata import as_unasked, index_names, is_unnamed_index, without_pandas
from padwise._schema.names import INPUT_IDS, SEQ_LENGTHS
from padwise._schema.types import Leaf


def with_boundaries(present: Collection[str], wanted: Iterable[str]) -> list[str]:
    """Returns the columns that a user chose, and `seq_lengths` too if they hold packed ids.

    Without it, the documents of a pack would attend to each other. Ids that go by another name
    than `input_ids` may be in any column.
    """
    names = list(wanted)
    has_ids = INPUT_IDS in names or (bool(names) and INPUT_IDS not in present)
    is_missing = has_ids and SEQ_LENGTHS in present and SEQ_LENGTHS not in names
    return [*names, SEQ_LENGTHS] if is_missing else names


def columns_to_read(schema: pa.Schema, wanted: Iterable[str] | None) -> list[str]:
    """Returns `wanted` with its boundaries, or by default all names but an unnamed pandas index."""
    if wanted is not None:
        names = require_columns(schema.names, wanted)
        lists = [field.name for field in schema if _holds_lists_of_numbers(field)]
        is_packed = SEQ_LENGTHS in lists and not set(lists).isdisjoint(names)
        return with_boundaries(lists, names) if is_packed else names
    return [name for name in schema.names if not is_unnamed_index(name)]


def _holds_lists_of_numbers(field: pa.Field) -> bool:
    leaf = Leaf.of((field.name,), field.type)
    return leaf.is_numeric and leaf.depth > 0


def with_chosen_columns(
    batches: list[pa.RecordBatch], wanted: Iterable[str] | None
) -> list[pa.RecordBatch]:
    """Returns `batches`, which share one schema, with only the `columns_to_read`."""
    if not batches:
        return batches
    schema = batches[0].schema
    names, index = columns_to_read(schema, wanted), index_names(schema)
    if names != schema.names:
        batches = [batch.select(names) for batch in batches]
    if index and (wanted is None or not set(index).isdisjoint(names)):
        # A named index is a column like any other from now on.
        unasked = index if wanted is None else ()
        fields = [as_unasked(own) if own.name in unasked else own for own in batches[0].schema]
        schema = pa.schema(fields, without_pandas(schema))
        batches = [pa.RecordBatch.from_arrays(batch.columns, schema=schema) for batch in batches]
    return batches


def in_any_case(present: list[str], name: str) -> str:
    """Returns `name` as the data spells it, ignoring case and spaces around a column's name.

    An exact match comes first. Without one, a `DataError` is raised unless just one column matches.
    """
    alike = [column for column in present if column.strip().casefold() == name.casefold()]
    return (
        alike[0] if len(alike) == 1 and name not in present else require_columns(present, [name])[0]
    )


def require_columns(present: Iterable[str], wanted: Iterable[str]) -> list[str]:
    """Returns `wanted` as a list, or raises `DataError` for a name that is not in `present`."""
    present, wanted = dict.fromkeys(present), list(wanted)
    for name in wanted:
        if name not in present:
            raise DataError(
                f"there is no column {name!r}; "
                f"the columns are: {', '.join(map(repr, present)) or 'none'}"
            )
    return wanted

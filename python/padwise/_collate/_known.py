"""Which schemas the core can collate by itself, once a view has shown what to make of them."""

import pyarrow as pa

from padwise import _native
from padwise._collate._recipe import Recipe
from padwise._data._source import is_read_as_stored


def known_schema(batch: pa.RecordBatch, recipe: Recipe) -> _native.KnownSchema | None:
    """None if `recipe`, which was made for this batch, needs Python to read any column."""
    entries = recipe.assembly.entries.values() if recipe.assembly else ()
    if not all(entry is None or isinstance(entry, bool) for entry in entries):
        return None
    schema = batch.schema
    for leaf in recipe.leaves:
        if len(leaf.path) > 1 or not is_read_as_stored(schema.field(leaf.name).type, leaf):
            return None
    columns = [(leaf.name, schema.get_field_index(leaf.name)) for leaf in recipe.leaves]
    return _native.KnownSchema.of(batch, recipe.native, columns, recipe)

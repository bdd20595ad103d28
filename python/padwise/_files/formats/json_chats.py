"""Keeps the chats in the blocks of one JSON file exact, although each block has its own types."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import pyarrow as pa

from padwise._schema.chats import (
    as_json_text,
    as_written,
    is_chat_struct,
    need_text,
    reads_as,
    text_type,
)


def keeping_chats(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yields the batches, with JSON text for chats that do not fit the structs before them."""
    before: dict[str, pa.Field] = {}
    for batch in batches:
        for index, field in enumerate(batch.schema):
            earlier = before.get(field.name, field)
            if need_text(earlier, field):
                chats = _like(earlier, batch.column(index))
                batch = batch.set_column(index, field.name, chats)
                before[field.name] = field.with_type(chats.type)
            elif is_chat_struct(field) or field.type == text_type(field.name):
                with suppress(pa.ArrowException):
                    before[field.name] = _merged(earlier, field.type)
        yield batch


def _like(earlier: pa.Field, chats: pa.Array) -> pa.Array:
    """Returns `chats` with the key order of `earlier` if that changes no row, or else as text."""
    if chats.type == text_type(earlier.name):
        return chats
    values = as_written(chats)
    with suppress(pa.ArrowException):
        merged = _merged(earlier, chats.type)
        if not need_text(earlier, merged) and reads_as(
            fit := pa.array(values, merged.type), values
        ):
            return fit
    return as_json_text(earlier.name, values)


def _merged(field: pa.Field, type: pa.DataType) -> pa.Field:
    schemas = [pa.schema([field]), pa.schema([field.with_type(type)])]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0)

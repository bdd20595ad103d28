"""The ids that packing put between documents.

They are kept in the schema's metadata, so that copied, joined, streamed and saved packs know them.
"""

from collections.abc import Iterable

import pyarrow as pa

_KEY = b"padwise.separator"


def separator_ids(schema: pa.Schema) -> list[int]:
    stored = (schema.metadata or {}).get(_KEY, b"")
    return [int(each) for each in stored.split(b",") if each.isdigit()]


def with_separators(schema: pa.Schema, more: Iterable[int]) -> pa.Schema:
    own = separator_ids(schema)
    ids = dict.fromkeys([*own, *more])
    if len(ids) == len(own):
        return schema
    return schema.with_metadata({**(schema.metadata or {}), _KEY: ",".join(map(str, ids))})


def is_same(schema: pa.Schema, other: pa.Schema) -> bool:
    """Equal in their fields, and in their separators."""
    return bool(schema == other) and separator_ids(schema) == separator_ids(other)

"""The limit on the keys of objects that differ from chunk to chunk.

Every row has room for every key of its column. So if new keys kept coming, memory would grow with
the square of the input.
"""

from collections import defaultdict

import pyarrow as pa

from padwise._errors import DataError
from padwise._schema.types import Path
from padwise._util.messages import columns_option

MAX_KEYS = 1000
TOO_MANY_KEYS = f"has more than {MAX_KEYS:,} different keys; store them as a list"


def keys_within(type: pa.DataType) -> set[Path]:
    """Returns the path of every struct member within `type`, also inside lists."""
    keys: set[Path] = set()
    pending: list[tuple[Path, pa.DataType]] = [((), type)]
    while pending:
        path, kind = pending.pop()
        for field in map(kind.field, range(kind.num_fields)):
            inner = (*path, field.name) if pa.types.is_struct(kind) else path
            keys.add(inner)
            pending.append((inner, field.type))
    return keys - {()}


class KeyCount:
    """Refuses a column whose keys in several schemas add up to more than `MAX_KEYS`.

    A type that has more by itself was declared so, as in Parquet, and is not counted.
    """

    def __init__(self) -> None:
        self._keys: dict[str, set[Path]] = defaultdict(set)

    def add(self, origin: str, schema: pa.Schema) -> None:
        for field in schema:
            if field.type.num_fields and len(own := keys_within(field.type)) <= MAX_KEYS:
                self._keys[field.name] |= own
                if len(self._keys[field.name]) > MAX_KEYS:
                    raise DataError(
                        f"{origin}: column {field.name!r} {TOO_MANY_KEYS}, "
                        f"or leave it out with {columns_option()}"
                    )

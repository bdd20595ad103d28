"""What packing is asked for, and what it comes to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from padwise._schema import _columns
from padwise._schema._columns import AtSeparator, Column
from padwise._util import Integers, _arguments

Strategy = Literal["best_fit", "concat"]
Overflow = Literal["error", "split", "truncate", "drop"]

#: Kept in the schema's metadata, so that copied, streamed and saved packs still know it.
_SEPARATOR_KEY = b"padwise.separator"


@dataclass(frozen=True)
class PackOptions:
    length: int
    strategy: Strategy = "best_fit"
    overflow: Overflow = "error"
    separator: int | None = None
    boundaries: bool | None = None
    drop_last: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        _arguments.choice("strategy", self.strategy, ("best_fit", "concat"))
        _arguments.choice("overflow", self.overflow, ("error", "split", "truncate", "drop"))
        _arguments.flag("drop_last", self.drop_last)
        boundaries = self.strategy == "best_fit" if self.boundaries is None else self.boundaries
        checked = {
            # The lengths of documents are stored as int32.
            "length": _arguments.integer("length", self.length, 1, 2**31 - 1),
            "separator": _arguments.optional_integer("separator", self.separator),
            "boundaries": _arguments.flag("boundaries", boundaries),
            "seed": _arguments.random_seed(self.seed),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True)
class PackReport:
    """What packing kept. `tokens_in` counts separators."""

    __module__ = "padwise"

    rows_in: int
    rows_out: int
    tokens_in: int
    tokens_dropped: int
    #: The tokens kept, over `rows_out * length`.
    fill: float

    @classmethod
    def of(
        cls, rows_in: int, rows_out: int, tokens_in: int, kept: int, length: int
    ) -> "PackReport":
        fill = kept / (rows_out * length) if rows_out else 0.0
        return cls(rows_in, rows_out, tokens_in, tokens_in - kept, fill)


@dataclass(frozen=True)
class Packs:
    """The arrays are those of `Packs` in rust/core/src/view.rs."""

    offsets: Integers
    rows: Integers
    starts: Integers | None
    sizes: Integers
    options: PackOptions
    report: PackReport
    #: The packed columns of the source, and what each holds at a separator.
    columns: Mapping[str, tuple[Column, AtSeparator]]

    def schema(self, metadata: dict[bytes, bytes] | None) -> pa.Schema:
        fields = [(name, _packed_type(*packed)) for name, packed in self.columns.items()]
        if self.options.boundaries:
            fields.append((_columns.SEQ_LENGTHS, pa.list_(pa.int32())))
        if self.options.separator is not None:
            metadata = {**(metadata or {}), _SEPARATOR_KEY: b"%d" % self.options.separator}
        return pa.schema(fields, metadata)


def separator_ids(schema: pa.Schema) -> list[int]:
    """The separator that these rows were packed with, if there is one."""
    stored = (schema.metadata or {}).get(_SEPARATOR_KEY, b"")
    return [int(stored)] if stored.isdigit() else []


def _packed_type(column: Column, at_separator: AtSeparator) -> pa.DataType:
    """The column's type as a list of any length, widened if the separator needs it."""
    values = column.leaf.values
    if pa.types.is_null(values) or not _holds(values, at_separator):
        values = pa.int64()
    for size in reversed(column.leaf.sizes[1:]):
        values = pa.list_(values, -1 if size is None else size)
    return (pa.large_list if pa.types.is_large_list(column.leaf.type) else pa.list_)(values)


def _holds(type: pa.DataType, at_separator: AtSeparator) -> bool:
    if isinstance(at_separator, str):
        return True
    value = at_separator["target"]["value"] if "target" in at_separator else at_separator["value"]
    if not pa.types.is_integer(type):
        # The integers that a float of this width holds exactly.
        return abs(value) <= 1 << {16: 11, 32: 24}.get(type.bit_width, 53)
    limits = np.iinfo(str(type))
    return limits.min <= value <= limits.max

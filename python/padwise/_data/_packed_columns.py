"""What a column holds once it is packed: its type, and its value at a separator."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from padwise._data._packs import PackOptions
from padwise._schema import _columns, _roles
from padwise._schema._columns import IGNORED_LABEL
from padwise._schema._roles import Column, Columns
from padwise._schema._separators import with_separators
from padwise._schema._types import Leaf

#: Labels have "target": they hold the separator only after a target.
AtSeparator = Literal["repeat", "increment", "token", "target"] | int

_AT_SEPARATOR: dict[str, AtSeparator] = {
    _columns.ATTENTION_MASK: 1,
    _columns.SPECIAL_TOKENS_MASK: 1,
    _columns.OFFSET_MAPPING: 0,
    _columns.POSITION_IDS: "increment",
    _columns.WORD_IDS: _columns.NO_WORD,
}


@dataclass(frozen=True)
class PackedColumn:
    #: As the source has it.
    column: Column
    at_separator: AtSeparator
    #: The largest separator, if the column holds it.
    token: int | None = None
    #: The ids that a target must equal, or it is a class.
    ids: Leaf | None = None

    def separator(self, number_of: Callable[[Leaf], int]) -> object:
        """`Separator` in rust/core/src/recipe.rs. `number_of` says how the core knows a column."""
        value = self.at_separator
        if value == "target":
            ids = self.ids and number_of(self.ids)
            return {"target": {"ignored": IGNORED_LABEL, "ids": ids}}
        return value if isinstance(value, str) else {"value": value}

    @property
    def type(self) -> pa.DataType:
        """A list of any length, widened if what packing adds needs it."""
        leaf = self.column.leaf
        ignored = IGNORED_LABEL if self.at_separator == "target" else None
        added = [self.at_separator, self.token, self.column.null, ignored]
        values = leaf.values
        if pa.types.is_null(values) or not all(_holds(values, each) for each in added):
            values = pa.int64()
        for size in reversed(leaf.sizes[1:]):
            values = pa.list_(values, -1 if size is None else size)
        return (pa.large_list if pa.types.is_large_list(leaf.type) else pa.list_)(values)


def packed_columns(
    columns: Columns, names: Collection[str], separator: int | None
) -> dict[str, PackedColumn]:
    chosen = {key: column for key, column in columns.items() if column.name in names}
    main = _roles.main_column(chosen)
    return {column.name: _packed(column, main, separator) for column in chosen.values()}


def _packed(column: Column, main: Column, separator: int | None) -> PackedColumn:
    if separator is None:
        return PackedColumn(column, "repeat")
    if column is main:
        return PackedColumn(column, "token", separator)
    if column.is_labels and column.leaf.kind != "bool":
        if column.key == (_columns.LABELS,) or column.ids == main.key:
            return PackedColumn(column, "target", separator, main.leaf)
        return PackedColumn(column, IGNORED_LABEL)
    own = (name for name in _columns.COMPANIONS if column.key == main.companion_key(name))
    return PackedColumn(column, _AT_SEPARATOR.get(next(own, column.companion or ""), "repeat"))


def is_packable(column: Column) -> bool:
    """Whether its type lets it be packed. Its lengths must, too."""
    if len(column.key) > 1 or column.name == _columns.SEQ_LENGTHS:
        return False
    # Labels that JSON turned into floats would be stacked, but packing must not lose them.
    is_plain = column.leaf.is_numeric and column.leaf.sizes == (None,)
    return is_plain or (column.is_padded and column.token_depth == 0)


def schema_of(
    packed: Mapping[str, PackedColumn], options: PackOptions, metadata: dict[bytes, bytes] | None
) -> pa.Schema:
    fields = [(name, column.type) for name, column in packed.items()]
    if options.boundaries:
        fields.append((_columns.SEQ_LENGTHS, pa.list_(pa.int32())))
    separators = [] if options.separator is None else [options.separator]
    return with_separators(pa.schema(fields, metadata), separators)


def _holds(type: pa.DataType, value: object) -> bool:
    if not isinstance(value, int):
        return True
    if not pa.types.is_integer(type):
        # The integers that a float of this width holds exactly.
        return abs(value) <= 1 << {16: 11, 32: 24}.get(type.bit_width, 53)
    limits = np.iinfo(str(type))
    return limits.min <= value <= limits.max

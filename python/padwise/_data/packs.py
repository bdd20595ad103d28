"""What packs are: the options, the plan, the report, and what each column holds once packed."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from padwise._schema.metadata import with_separators
from padwise._schema.names import (
    ATTENTION_MASK,
    COMPANIONS,
    IGNORED_LABEL,
    LABELS,
    NO_WORD,
    OFFSET_MAPPING,
    POSITION_IDS,
    SEQ_LENGTHS,
    SPECIAL_TOKENS_MASK,
    WORD_IDS,
)
from padwise._schema.roles import Column, Columns, main_column
from padwise._schema.types import Leaf
from padwise._util import Integers, arguments
from padwise._util.pickling import Picklable, Pickled

Strategy = Literal["best_fit", "concat"]
Overflow = Literal["error", "split", "truncate", "drop"]


@dataclass(frozen=True)
class PackOptions(Picklable):
    _pickled = Pickled(
        "pack options",
        "length",
        "strategy",
        "overflow",
        "separator",
        "boundaries",
        "drop_last",
        "seed",
    )

    length: int
    strategy: Strategy = "best_fit"
    overflow: Overflow = "error"
    separator: int | None = None
    boundaries: bool | None = None
    drop_last: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        arguments.choice("strategy", self.strategy, ("best_fit", "concat"))
        arguments.choice("overflow", self.overflow, ("error", "split", "truncate", "drop"))
        arguments.flag("drop_last", self.drop_last)
        boundaries = self.strategy == "best_fit" if self.boundaries is None else self.boundaries
        checked = {
            # The lengths of documents are stored as int32.
            "length": arguments.integer("length", self.length, 1, 2**31 - 1),
            "separator": arguments.optional_integer("separator", self.separator),
            "boundaries": arguments.flag("boundaries", boundaries),
            "seed": arguments.random_seed(self.seed),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True)
class PackReport(Picklable):
    """What packing kept.

    Attributes:
        rows_in: The documents.
        rows_out: The packs.
        tokens_in: Separators count too.
        tokens_dropped: By `overflow` or `drop_last`.
        fill: The tokens kept, over `rows_out * length`.

    Example:
        >>> padwise.Dataset({"input_ids": [[5], [6, 7]]}).pack(4).report
        PackReport(rows_in=2, rows_out=1, tokens_in=3, tokens_dropped=0, fill=0.75)
    """

    __module__ = "padwise"
    _pickled = Pickled("pack report", "rows_in", "rows_out", "tokens_in", "tokens_dropped", "fill")

    rows_in: int
    rows_out: int
    tokens_in: int
    tokens_dropped: int
    fill: float

    @classmethod
    def of(
        cls, rows_in: int, rows_out: int, tokens_in: int, kept: int, length: int
    ) -> "PackReport":
        fill = kept / (rows_out * length) if rows_out else 0.0
        return cls(rows_in, rows_out, tokens_in, tokens_in - kept, fill)


@dataclass(frozen=True)
class Packs(Picklable):
    """The arrays are those of `Packs` in rust/core/src/view.rs."""

    _pickled = Pickled(
        "packs", "offsets", "rows", "starts", "sizes", "options", "report", "names", "separators"
    )

    offsets: Integers
    rows: Integers
    starts: Integers | None
    sizes: Integers
    options: PackOptions
    report: PackReport
    #: The columns of the source that are packed.
    names: tuple[str, ...]
    #: Of joined packs, the separator of each fragment. `options` then has the largest.
    separators: tuple[int | None, ...] | None = None

    def separators_of(self, fragments: int) -> tuple[int | None, ...]:
        return self.separators or (self.options.separator,) * fragments


#: Labels have "target": they hold the separator only after a target.
AtSeparator = Literal["repeat", "increment", "token", "target"] | int

_AT_SEPARATOR: dict[str, AtSeparator] = {
    ATTENTION_MASK: 1,
    SPECIAL_TOKENS_MASK: 1,
    OFFSET_MAPPING: 0,
    POSITION_IDS: "increment",
    WORD_IDS: NO_WORD,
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
    main = main_column(chosen)
    return {column.name: _packed(column, main, separator) for column in chosen.values()}


def _packed(column: Column, main: Column, separator: int | None) -> PackedColumn:
    if separator is None:
        return PackedColumn(column, "repeat")
    if column is main:
        return PackedColumn(column, "token", separator)
    if column.is_labels and column.leaf.kind != "bool":
        if column.key == (LABELS,) or column.ids == main.key:
            return PackedColumn(column, "target", separator, main.leaf)
        return PackedColumn(column, IGNORED_LABEL)
    own = (name for name in COMPANIONS if column.key == main.companion_key(name))
    return PackedColumn(column, _AT_SEPARATOR.get(next(own, column.companion or ""), "repeat"))


def is_packable(column: Column) -> bool:
    """Whether its type lets it be packed. Its lengths must, too."""
    if len(column.key) > 1 or column.name == SEQ_LENGTHS:
        return False
    # Labels that JSON turned into floats would be stacked, but packing must not lose them.
    is_plain = column.leaf.is_numeric and column.leaf.sizes == (None,)
    return is_plain or (column.is_padded and column.token_depth == 0)


def packed_schema(
    packed: Mapping[str, PackedColumn], options: PackOptions, metadata: dict[bytes, bytes] | None
) -> pa.Schema:
    fields = [(name, column.type) for name, column in packed.items()]
    if options.boundaries:
        fields.append((SEQ_LENGTHS, pa.list_(pa.int32())))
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

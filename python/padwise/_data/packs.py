"""The options, plan and report of packing, and the rules for what each packed column holds."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa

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
from padwise._schema.notes import note_of, notes_of, with_notes, with_separators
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
        rows_in: The number of documents.
        rows_out: The number of packs.
        tokens_in: The number of tokens in the documents, including separators.
        tokens_dropped: The number of tokens that `overflow` or `drop_last` removed.
        fill: The number of tokens kept, divided by `rows_out * length`.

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
    """The plan that says which pieces of which documents make up each pack.

    The four arrays are those of `Packs` in rust/core/src/view.rs.
    """

    _pickled = Pickled(
        "packs", "offsets", "rows", "starts", "sizes", "options", "report", "names", "separators"
    )

    #: Pack `i` is made of the pieces from `offsets[i]` up to `offsets[i + 1]`.
    offsets: Integers
    #: The source row of each piece.
    rows: Integers
    #: The token of its row at which each piece starts, or None if all start at 0.
    starts: Integers | None
    #: The number of tokens in each pack.
    sizes: Integers
    options: PackOptions
    report: PackReport
    #: The columns of the source that are packed.
    names: tuple[str, ...]
    #: The separator of each fragment, if these packs were joined from several views.
    #: `options.separator` is then the largest of them.
    separators: tuple[int | None, ...] | None = None

    def separators_of(self, fragments: int) -> tuple[int | None, ...]:
        """Returns the separator of each fragment, for a source with this many fragments."""
        return self.separators or (self.options.separator,) * fragments


#: What a column holds at a separator: the previous value ("repeat"), that value plus one
#: ("increment"), the separator itself ("token") or a fixed number. Labels use "target", which is
#: the separator after a target, and the ignored label after anything else.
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
    """A column of a packed view, with the rule for its value at each separator."""

    #: The column as it is in the source, before packing.
    column: Column
    at_separator: AtSeparator
    #: The largest separator, if the column holds it.
    token: int | None = None
    #: The ids that a label must equal to count as a target. A label that differs is a class.
    ids: Leaf | None = None

    def separator(self, number_of: Callable[[Leaf], int]) -> object:
        """Returns `at_separator` in the form of `Separator` in rust/core/src/recipe.rs.

        `number_of` returns the index by which the core refers to a column.
        """
        value = self.at_separator
        if value == "target":
            ids = self.ids and number_of(self.ids)
            return {"target": {"ignored": IGNORED_LABEL, "ids": ids}}
        return value if isinstance(value, str) else {"value": value}

    @property
    def type(self) -> pa.DataType:
        """The list type of the packed column, which has no fixed length.

        The values are widened to int64 if their type cannot hold a value that packing adds, such as
        -100 in a uint16 column.
        """
        leaf = self.column.leaf
        ignored = IGNORED_LABEL if self.at_separator == "target" else None
        added = [self.at_separator, self.token, self.column.null, ignored]
        values = leaf.values
        if pa.types.is_null(values) or not all(_holds(values, value) for value in added):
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
    """Decides from the name and role of `column` what it holds at a separator."""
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
    """Returns whether the column's type allows packing. The caller must still check its lengths."""
    if len(column.key) > 1 or column.name == SEQ_LENGTHS:
        return False
    # Any plain list of numbers qualifies, whatever its role. Labels that JSON turned into floats
    # have the role "stacked", but packing must not lose them.
    is_plain = column.leaf.is_numeric and column.leaf.sizes == (None,)
    return is_plain or (column.is_padded and column.token_depth == 0)


def packed_schema(
    packed: Mapping[str, PackedColumn], options: PackOptions, metadata: dict[bytes, bytes] | None
) -> pa.Schema:
    fields = [(name, column.type) for name, column in packed.items()]
    if options.boundaries:
        fields.append((SEQ_LENGTHS, pa.list_(pa.int32())))
    separators = [] if options.separator is None else [options.separator]
    schema = with_separators(pa.schema(fields, metadata), separators)
    main = main_column({own.column.key: own.column for own in packed.values()})
    notes, note = notes_of(schema), note_of(schema, main.name)
    has_positions = any(
        own.column.key == main.companion_key(POSITION_IDS) for own in packed.values()
    )
    notes[main.name] = replace(
        note,
        lost_line_breaks=note.lost_line_breaks and options.separator is None,
        joins_documents=bool(has_positions or note.vocabulary) and not options.boundaries,
    )
    return with_notes(schema, notes)


def _holds(type: pa.DataType, value: object) -> bool:
    """Returns whether `type` holds `value` exactly. It is true for anything but an integer."""
    if not isinstance(value, int):
        return True
    if not pa.types.is_integer(type):
        # A float holds integers exactly up to 2 to the power of its significand's bits.
        return abs(value) <= 1 << {16: 11, 32: 24}.get(type.bit_width, 53)
    limits = np.iinfo(str(type))
    return limits.min <= value <= limits.max

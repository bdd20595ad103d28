"""Plans packs from the lengths of documents, and decides which columns go into them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import pyarrow as pa

from padwise import _arguments, _columns, _native
from padwise._columns import Column
from padwise._errors import DataError
from padwise._schema import Path
from padwise._source import Integers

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
    columns: Mapping[str, tuple[Column, object]]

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


class Rows(Protocol):
    """What packing needs of a view."""

    order: Integers | None

    @property
    def columns(self) -> Mapping[Path, Column]: ...
    def token_counts(self, column: Column, allow_nulls: bool = True) -> Integers: ...
    def describe(self, row: int) -> str: ...


@dataclass(frozen=True)
class _Positions:
    """Names the rows of a view by their position in it."""

    view: Rows

    def describe(self, position: int) -> str:
        order = self.view.order
        return self.view.describe(position if order is None else int(order[position]))


def document_lengths(view: Rows, separator: int | None) -> Integers:
    """The tokens of each row as packing counts them."""
    lengths = view.token_counts(_main(view), allow_nulls=False)
    if separator is not None:
        np.add(lengths, 1, out=lengths, where=lengths > 0)
    return lengths


def packable_columns(view: Rows, required: Sequence[str] | None = None) -> list[str]:
    """The columns that are packed with the main one. Each of `required` must be, and no other."""
    main = _main(view)
    names, expected = [], None
    for column in view.columns.values():
        is_flat_list = _is_per_token(column) and len(column.key) == 1 and column.token_depth == 0
        if not is_flat_list or column.name == _columns.SEQ_LENGTHS:
            continue
        if required is not None and column.name not in required:
            continue
        if column is not main:
            expected = view.token_counts(main) if expected is None else expected
            if (differs := view.token_counts(column) != expected).any():
                if required or column.ids == main.key or column.key == (_columns.LABELS,):
                    row = _Positions(view).describe(int(differs.argmax()))
                    raise DataError(
                        f"column {column.name!r}, {row}: its length differs from that of "
                        f"{main.name!r}, so they cannot be packed together; "
                        "columns=[...] leaves a column out"
                    )
                continue
        names.append(column.name)
    return names if required is None else _columns.require(names, required)


def _is_per_token(column: Column) -> bool:
    # Labels that JSON turned into floats would be stacked, but packing must not lose them.
    return column.is_padded or (column.leaf.is_numeric and column.leaf.sizes == (None,))


def _main(view: Rows) -> Column:
    main = _columns.main_column(view.columns)
    if main.token_depth or len(main.key) > 1:
        raise DataError(f"column {main.name!r} is nested, and only plain lists can be packed")
    return main


def plan(view: Rows, options: PackOptions, names: Sequence[str], skip: int) -> Packs:
    """Packs the columns `names`. For "concat", the first `skip` tokens are left out."""
    if options.boundaries and (_columns.SEQ_LENGTHS,) in view.columns:
        raise DataError(
            f"the rows are packed already: packing them again would lose the boundaries in "
            f"{_columns.SEQ_LENGTHS!r}; pack the original documents, or pass boundaries=False"
        )
    main, lengths = _main(view), document_lengths(view, options.separator)
    if options.strategy == "concat":
        offsets, rows, starts, sizes = _native.concat(
            lengths, options.length, options.drop_last, skip
        )
    else:
        offsets, rows, starts, sizes = _native.best_fit(
            lengths, options.length, options.overflow, options.seed, main.name, _Positions(view)
        )
    tokens_in, kept = max(int(lengths.sum()) - skip, 0), int(sizes.sum())
    report = PackReport.of(len(lengths), len(sizes), tokens_in, kept, options.length)
    del lengths
    columns = {
        column.name: (column, column.at_separator(options.separator, main))
        for column in view.columns.values()
        if column.name in names
    }
    rows = rows if view.order is None else view.order[rows]
    return Packs(offsets, rows, starts, sizes, options, report, columns)


def _packed_type(column: Column, at_separator: object) -> pa.DataType:
    """The column's type as a list of any length, widened if the separator needs it."""
    values = column.leaf.values
    if pa.types.is_null(values) or not _holds(values, at_separator):
        values = pa.int64()
    for size in reversed(column.leaf.sizes[1:]):
        values = pa.list_(values, -1 if size is None else size)
    return (pa.large_list if pa.types.is_large_list(column.leaf.type) else pa.list_)(values)


def _holds(type: pa.DataType, at_separator: object) -> bool:
    if not isinstance(at_separator, dict):
        return True
    value: int = at_separator.get("target", at_separator)["value"]
    if not pa.types.is_integer(type):
        # The integers that a float of this width holds exactly.
        return abs(value) <= 1 << {16: 11, 32: 24}.get(type.bit_width, 53)
    limits = np.iinfo(str(type))
    return limits.min <= value <= limits.max

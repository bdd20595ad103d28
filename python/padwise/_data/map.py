"""Runs a user's function on record batches, for `map_batches` and for a stream's `transform`."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from padwise._data.inputs import arrow_batches
from padwise._data.view import View
from padwise._errors import escaped
from padwise._schema.metadata import class_names, with_class_names
from padwise._schema.notes import (
    is_marked_as_repeating,
    marked_as_repeating,
    notes_of,
    separator_ids,
    with_notes,
    with_separators,
)
from padwise._schema.types import Leaf
from padwise._schema.unify import CommonSchema
from padwise._util import arguments
from padwise._util.pickling import Picklable, Pickled
from padwise._util.threads import Prefetcher, ThreadGroup
from padwise._util.trees import map_columns

Function = Callable[[pa.RecordBatch], Any]

SAME_COLUMNS = "have the function return the same columns, of like types, for every batch"
_BATCHES_AHEAD_A_THREAD = 2


@dataclass(frozen=True)
class MapOptions(Picklable):
    _pickled = Pickled("map options", "function", "batch_size", "num_threads")

    function: Function
    batch_size: int
    num_threads: int

    @classmethod
    def checked(cls, function: Function, batch_size: int, num_threads: int) -> Self:
        if not callable(function):
            raise TypeError(f"function must be a function of a batch, not {function!r}")
        return cls(
            function,
            arguments.integer("batch_size", batch_size, 1),
            arguments.integer("num_threads", num_threads, 1),
        )

    @property
    def batches_ahead(self) -> int:
        return _BATCHES_AHEAD_A_THREAD * self.num_threads


def mapped_batches(view: View, options: MapOptions) -> Generator[pa.RecordBatch, None, None]:
    """Yields what the function makes of `view`. If that has no rows, it is one empty batch."""
    rows, size = range(len(view)), options.batch_size
    pieces = (rows[start : start + size] for start in rows[::size] or [0])

    def work(positions: range) -> list[pa.RecordBatch]:
        return mapped(view, positions, options.function)

    common, empty, made = CommonSchema(remedy=SAME_COLUMNS), pa.record_batch([]), 0
    with ExitStack() as stack:
        results: Iterator[list[pa.RecordBatch]] = map(work, pieces)
        if options.num_threads > 1:
            group, limit = stack.enter_context(ThreadGroup()), options.batches_ahead
            results = iter(
                Prefetcher(group, pieces, work, limit=limit, threads=options.num_threads)
            )
        for batch in (batch for result in results for batch in result):
            if len(batch):
                common.add(f"those from row {made} on", batch.schema)
                made += len(batch)
                yield batch
            elif batch.num_columns > empty.num_columns:
                empty = batch
    if not made:
        yield empty


def mapped(view: View, positions: range, function: Function) -> list[pa.RecordBatch]:
    """Returns what `function` makes of the rows at `positions`.

    If it makes more rows than it got, some are copies or pieces of one row, and are marked so.
    """

    def origin() -> str:
        first = view.describe_position(positions[0]) if positions else "an empty dataset"
        return f"the {len(positions):,} rows from {first}"

    batches = transformed(view.take(positions), function, origin)
    if sum(map(len, batches)) <= len(positions):
        return batches
    return [
        own.replace_schema_metadata(marked_as_repeating(own.schema).metadata) for own in batches
    ]


def transformed(
    batch: pa.RecordBatch, function: Function, origin: Callable[[], str]
) -> list[pa.RecordBatch]:
    """Returns what `function` makes of `batch`. An error gets a note that names the `origin`."""
    try:
        batches = arrow_batches(owned(function(batch)))
    except Exception as error:
        error.add_note(f"while transforming {escaped(origin())}")
        raise
    return [_with_metadata(made, batch) for made in batches]


def _with_metadata(made: pa.RecordBatch, before: pa.RecordBatch) -> pa.RecordBatch:
    """Returns `made` with what is known of `before`, as far as that still holds.

    A column that kept its name keeps its note, and one that also kept its values keeps its class
    names. The note that lines lack their breaks is taken back if the function has put them back.
    """
    schema = made.schema
    notes = notes_of(before.schema) | notes_of(schema)
    notes = {name: note for name, note in notes.items() if name in schema.names}
    for name, note in notes.items():
        is_text = schema.field(name).type in (pa.string(), pa.large_string())
        if note.lost_line_breaks and is_text and pc.all(pc.ends_with(made[name], "\n")).as_py():
            notes[name] = replace(note, lost_line_breaks=False)
    schema = with_separators(with_notes(schema, notes), separator_ids(before.schema))
    if is_marked_as_repeating(before.schema):
        schema = marked_as_repeating(schema)
    for name, classes in class_names(before.schema).items():
        is_unnamed = name in schema.names and name not in class_names(schema)
        if is_unnamed and _are_equal(made[name], before[name]):
            schema = with_class_names(schema, name, classes)
    return made.replace_schema_metadata(schema.metadata)


def _are_equal(made: pa.Array, before: pa.Array) -> bool:
    """Returns whether two columns of class numbers have the same values, in any kind of list."""
    own, other = Leaf.of((), made.type), Leaf.of((), before.type)
    is_alike = (own.sizes, own.values) == (other.sizes, other.values)
    return is_alike and bool(made.cast(before.type).equals(before))


def owned(data: Any) -> Any:
    """Returns `data` with copies of the arrays and tensors in its mappings.

    Arrow would share their memory, and the code that made them may fill them again while the rows
    wait to be used.
    """
    return map_columns(_copied, data)


def _copied(cells: Any) -> Any:
    if isinstance(cells, np.ndarray):
        return cells.copy()
    return cells.detach().clone() if hasattr(cells, "detach") else cells

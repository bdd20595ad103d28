"""Running a user's function on a stream, several batches at once."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

from padwise._data.fragment import Fragment
from padwise._data.map import SAME_COLUMNS, MapOptions, mapped
from padwise._data.source_view import SourceView
from padwise._schema.unify import CommonSchema
from padwise._stream.node import Context, RowQueue, Stage, Window, name_of
from padwise._stream.policy import Policy
from padwise._util.pickling import Pickled
from padwise._util.threads import Prefetcher


@dataclass(frozen=True, eq=False)
class Map(Stage):
    """The stage of `map_batches`. Each window is what the function makes of one batch."""

    _pickled = Pickled("map stage", "options")

    options: MapOptions

    def describe(self, policy: Policy) -> str:
        return f"map_batches({self.options.batch_size})"

    def stamp(self) -> object:
        return name_of(self.options.function)

    def windows(self, context: Context, cursor: Any) -> Iterator[Window]:
        options, common = self.options, CommonSchema(remedy=SAME_COLUMNS)
        for fragment, own_cursor in Prefetcher(
            context.threads,
            self._batches(replace(context, changes_rows=True), cursor),
            self._mapped,
            limit=options.batches_ahead,
            threads=options.num_threads,
        ):
            if fragment.rows:
                view = SourceView.of_fragment(fragment)
                common.add(str(fragment.name), view.schema)
                yield Window(view, own_cursor)

    def _batches(self, context: Context, cursor: Any) -> Generator[Window, None, None]:
        queue = RowQueue(self.inputs[0], context, cursor)
        while not queue.at_end:
            view = queue.peek(self.options.batch_size)
            yield Window(view, queue.cursor)
            queue.advance(len(view))

    def _mapped(self, batch: Window) -> tuple[Fragment, Any]:
        made = mapped(batch.view, range(len(batch.view)), self.options.function)
        name = f"what map_batches made of the batch from {batch.view.describe_position(0)}"
        return Fragment(made, name), batch.cursor

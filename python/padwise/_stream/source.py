"""The leaf of a stream's tree: it reads one share of some shards, and transforms the rows."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from padwise import _native
from padwise._data.fragment import Fragment
from padwise._data.inputs import arrow_batches
from padwise._data.source import Source
from padwise._data.source_view import SourceView
from padwise._schema.notes import notes_of, with_notes
from padwise._schema.unify import CommonSchema
from padwise._stream.inputs import Request, Sharded, owned
from padwise._stream.node import Context, Node, Window
from padwise._stream.policy import Policy
from padwise._stream.reading import Chunk, read_chunks
from padwise._stream.shares import deal
from padwise._util.pickling import Pickled
from padwise._util.threads import Prefetcher

READERS_FOR_SHUFFLING = 8
# The bytes that a chunk counts against the look-ahead on top of its rows, so that the number of
# empty chunks is bounded too.
_CHUNK_OVERHEAD = 2048


@dataclass(frozen=True, eq=False)
class StreamSource(Node):
    _pickled = Pickled(
        "stream source", "data", "columns", "transform", "batch_size", "num_threads", "lookahead"
    )

    data: Sharded
    columns: Sequence[str] | None
    transform: Callable[[pa.RecordBatch], Any] | None
    batch_size: int
    num_threads: int
    lookahead: int

    def identity(self, policy: Policy) -> dict[str, Any]:
        return {
            "data": self.data.identity(policy),
            "columns": self.columns and list(self.columns),
            "transform": self.transform is not None,
            "stream_batch_size": self.batch_size,
            "stages": [],
        }

    def shares_made(self) -> list[int | None]:
        return [self.data.shares_made()]

    def windows(self, context: Context, cursor: Any) -> Iterator[Window]:
        readers, rows, epoch, seed = 1, self.batch_size, 0, None
        if shuffle := context.shuffle:
            readers, epoch = READERS_FOR_SHUFFLING, context.epoch
            seed = _native.mix([shuffle.seed, epoch])
            # The chunks are small enough for each buffer to get rows from every reader.
            rows = min(rows, max(1, shuffle.buffer_size // readers))
        shares = context.share.count
        by_rows = context.by_rows and shares > 1 and not (context.by_tokens or self.transform)
        shards = self.data.shards(Request(context.threads, shares, epoch, by_rows, context.policy))
        dealt = deal(shards, context.share, readers, seed)
        transformed = Prefetcher[tuple[Fragment, Any, float]](
            context.threads,
            read_chunks(context.threads, dealt, rows, cursor),
            lambda item: (self._transformed(item[0]), item[1], item[2]),
            limit=self.lookahead,
            weigh=lambda item: _CHUNK_OVERHEAD + sum(map(_bytes_of, item[0].batches)),
            threads=self.num_threads,
        )
        common = CommonSchema()
        for fragment, own_cursor, read in transformed:
            context.tallies[self] = read
            if fragment.rows:
                view = SourceView.of(Source([fragment]))
                # This raises an error if the files disagree on their columns.
                common.add(str(fragment.name), view.schema)
                yield Window(view, own_cursor)

    def _transformed(self, chunk: Chunk) -> Fragment:
        """Returns the chunk's rows after the transform, named so that errors can point at them."""
        if self.transform is None:
            return Fragment([chunk.batch], chunk.name, chunk.first_row)
        last_row = chunk.first_row + len(chunk.batch) - 1
        origin = f"rows {chunk.first_row} to {last_row} of {chunk.name}"
        try:
            batches = arrow_batches(owned(self.transform(chunk.batch)))
        except Exception as error:
            error.add_note(f"while transforming {origin}")
            raise
        batches = [_with_notes(batch, chunk.batch.schema) for batch in batches]
        if sum(map(len, batches)) == len(chunk.batch):
            return Fragment(batches, chunk.name, chunk.first_row)
        return Fragment(batches, f"what the transform made of {origin}")


def _with_notes(batch: pa.RecordBatch, before: pa.Schema) -> pa.RecordBatch:
    """Returns what a transform made, in which a column that kept its name keeps its note.

    The note that lines lack their breaks is taken back if the transform has put them back.
    """
    notes = notes_of(before) | notes_of(batch.schema)
    notes = {name: note for name, note in notes.items() if name in batch.schema.names}
    for name, note in notes.items():
        is_text = batch.schema.field(name).type in (pa.string(), pa.large_string())
        if note.lost_line_breaks and is_text and pc.all(pc.ends_with(batch[name], "\n")).as_py():
            notes[name] = replace(note, lost_line_breaks=False)
    if not notes:
        return batch
    return batch.replace_schema_metadata(with_notes(batch.schema, notes).metadata)


def sources_of(node: Node) -> list[StreamSource]:
    return [below for below in node.walk() if isinstance(below, StreamSource)]


def progress_of(node: Node, tallies: dict[Node, Any]) -> float:
    """Returns roughly what fraction of its share a pass has read, averaged over the sources."""
    return statistics.fmean(tallies.get(source, 0) for source in sources_of(node))


def _bytes_of(batch: pa.RecordBatch) -> int:
    try:
        return int(batch.nbytes)
    except pa.ArrowException:  # Older pyarrow cannot measure a slice of a view type.
        return int(batch.get_total_buffer_size())
